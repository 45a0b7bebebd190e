// Markdown within a paragraph: code, emphasis and links. HTML and formulas stay the text that they are.

import { element } from "./dom.js";

/** More unclosed marks of emphasis than this are plain text, which bounds the depth of the nodes. */
const MAX_OPEN_MARKS = 16;

const TOKEN = new RegExp(
  [
    /(?<ticks>`+)(?:(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`))?/,
    /(?<formula>\\\(.{1,500}?\\\)|\\\[[^]{1,1000}?\\\]|\$\$[^$]{1,1000}\$\$|\$(?!\s)[^$\n`]{1,500}(?<![\s*])\$(?!\d))/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"\n]*")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`"*]|\([^\s<>()]*\))+(?<![.,:;!?'_~]))/,
    /(?<marks>\*+|_+|~~)/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);

/** A link to a web or mail address. An image is one too, so that nothing is fetched unless the reader asks. */
function link(address, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return source;
  const made = element("a", children);
  return Object.assign(made, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
}

/** Whether a run of marks between these characters may open and close emphasis. */
function sidesOf(mark, before = " ", after = " ") {
  // The underscores in snake_case mark nothing, nor do the stars in 2*3*4 and a**2.
  const joins = (left, right) => left.test(before) && right.test(after);
  const word = /[\p{L}\p{N}]/u;
  if (mark === "_" ? joins(word, word) : joins(/[\w)]/, /[a-z0-9]/)) return {};
  return { opens: /\S/.test(after), closes: /\S/.test(before) };
}

/** The nodes and strings of a text, in order. */
class Pieces {
  all = [];
  /** The runs of marks that are not closed yet, each with its place in `all`. */
  #open = [];

  addMarks(marks, before, after) {
    const mark = marks[0];
    const { opens, closes } = sidesOf(mark, before, after);
    let left = marks.length;
    while (closes && left > 0) {
      const used = this.#close(mark, left);
      if (used === 0) break;
      left -= used;
    }
    if (opens && left > 0 && left <= 3 && this.#open.length < MAX_OPEN_MARKS) {
      this.#open.push({ mark, place: this.all.length });
    }
    this.all.push(mark.repeat(left));
  }

  /** Wraps all since the last open run of `mark`. Returns how many of the `available` marks that took. */
  #close(mark, available) {
    const index = this.#open.findLastIndex((run) => run.mark === mark);
    if (index < 0) return 0;
    const { place } = this.#open[index];
    const used = Math.min(2, available, this.all[place].length);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    this.all.push(element(tag, this.all.splice(place + 1)));
    this.all[place] = this.all[place].slice(used);
    this.#open.length = this.all[place] ? index + 1 : index;
    return used;
  }
}

export function inline(text, mayLink = true) {
  const pieces = new Pieces();
  let end = 0;
  for (const { 0: source, index, groups } of text.matchAll(TOKEN)) {
    const { code, escaped, label, target, bracketed, bare, marks } = groups;
    const address = bracketed ?? bare;
    pieces.all.push(text.slice(end, index));
    end = index + source.length;
    if (marks) pieces.addMarks(marks, text[index - 1], text[end]);
    else if (code) pieces.all.push(element("code", code.replace(/^ (.+) $/, "$1")));
    else if (target) pieces.all.push(link(target, label ? inline(label, false) : target, source));
    else if (address && mayLink) pieces.all.push(link(address, address, source));
    else pieces.all.push(escaped ?? source);
  }
  return [...pieces.all, text.slice(end)].filter(Boolean);
}
