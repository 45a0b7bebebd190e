// Markdown's blocks, as models write them: paragraphs, headings, code, lists, quotes, tables and rules.
//
// A *reader* is given the lines and the index of one. If its kind of block starts there, it returns the index at
// which the block ends, and a function that builds its node.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

/** Lists and quotes that are nested deeper than this stay text. */
const MAX_DEPTH = 12;
/** So does a table with more columns. */
const MAX_COLUMNS = 64;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

/** The index of the first line from `start` on that passes a test, or else the number of lines. */
function findFrom(lines, start, test) {
  let index = start;
  while (index < lines.length && !test(lines[index], index)) index += 1;
  return index;
}

/** A block that is not closed yet reaches to the end, as it does while it is being written. */
function readCode(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) =>
    indentOf(line) < indent.length + 4 && line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const last = findFrom(lines, start + 1, closes);
  const build = () => {
    const text = lines.slice(start + 1, last).map((line) => outdent(line, indent.length)).join("\n");
    const head = element("div", element("small", language), copyButton(() => text));
    return element("div.code", head, element("pre", element("code", text)));
  };
  return [last + 1, build];
}

/** The page's own headings take the first two levels. */
function readHeading(lines, start) {
  const [, hashes, text] = HEADING.exec(lines[start]) ?? [];
  return hashes && [start + 1, () => element(`h${Math.min(6, hashes.length + 2)}`, inline(text))];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) && [start + 1, () => element("hr")];
}

function readQuote(lines, start, depth) {
  if (!QUOTE.test(lines[start])) return null;
  const end = findFrom(lines, start, (line) => !QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [end, () => element("blockquote", nodes(inner(), depth + 1))];
}

/** An item has all that is indented under it. That is looser than CommonMark, since models often indent too little. */
function readList(lines, start, depth) {
  const [, indent, number] = ITEM.exec(lines[start]) ?? [];
  if (indent === undefined) return null;
  const leavesItem = (line) => !isBlank(line) && line[0] !== "\t" && indentOf(line) < indent.length + 2;
  const items = [];
  let end = start;
  while (end < lines.length && !RULE.test(lines[end])) {
    const marker = ITEM.exec(lines[end]);
    if (!marker || Boolean(marker[2]) !== Boolean(number)) break;
    const first = end;
    end = findFrom(lines, first + 1, leavesItem);
    const unnest = (line) => (line[0] === "\t" ? line.slice(1) : outdent(line, marker[0].length));
    const rest = lines.slice(first + 1, end).map(unnest);
    items.push([lines[first].slice(marker[0].length), ...rest]);
  }
  const build = () => {
    const list = element(number ? "ol" : "ul", items.map((item) => element("li", nodes(item, depth + 1))));
    if (number) list.start = Number(number);
    return list;
  };
  return [end, build];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const dashes = cellsOf(lines[start + 1]);
  return dashes.length <= MAX_COLUMNS && dashes.every((cell) => /^:?-+:?$/.test(cell));
}

function readTable(lines, start) {
  if (!startsTable(lines, start)) return null;
  const end = findFrom(lines, start + 2, (line) => !line.includes("|"));
  const dashes = cellsOf(lines[start + 1]);
  const cell = (tag, text, column) => {
    const made = element(tag, inline(text));
    if (dashes[column]?.endsWith(":")) made.style.textAlign = dashes[column].startsWith(":") ? "center" : "right";
    return made;
  };
  const row = (tag, line) => element("tr", cellsOf(line).map((text, column) => cell(tag, text, column)));
  const build = () => {
    const body = element("tbody", lines.slice(start + 2, end).map((line) => row("td", line)));
    return element("div.table", element("table", element("thead", row("th", lines[start])), body));
  };
  return [end, build];
}

function readParagraph(lines, start) {
  const interrupts = (line, index) =>
    isBlank(line) || [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line)) || startsTable(lines, index);
  const end = findFrom(lines, start + 1, interrupts);
  return [end, () => element("p", inline(lines.slice(start, end).join("\n").trim()))];
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function blocksOf(lines, depth) {
  const blocks = [];
  const nextFrom = (index) => findFrom(lines, index, (line) => !isBlank(line));
  for (let start = nextFrom(0); start < lines.length; ) {
    const [end, build] = READERS.reduce((found, read) => found || read(lines, start, depth), null);
    blocks.push({ source: lines.slice(start, end).join("\n"), build });
    start = nextFrom(end);
  }
  return blocks;
}

function nodes(lines, depth) {
  if (depth > MAX_DEPTH) return element("p", lines.join("\n"));
  return blocksOf(lines, depth).map(({ build }) => build());
}

/** Shows a text that grows. Blocks that have not changed keep their nodes, and so their selection and focus. */
export class MarkdownView {
  node = element("div.text");
  #sources = [];

  show(text) {
    const blocks = blocksOf(text.split(/\r?\n/), 0);
    const kept = findFrom(blocks, 0, ({ source }, index) => source !== this.#sources[index]);
    while (this.node.children.length > kept) this.node.lastChild.remove();
    for (const { build } of blocks.slice(kept)) this.node.append(build());
    this.#sources = blocks.map(({ source }) => source);
  }
}
