// The chats: which one is open, and what Send, Stop, Retry and Edit do to it.
//
// Besides what is stored, a chat may have an `error` to show, and a `turn` while an answer is under way. A turn has
// its own list of messages, which becomes the chat's with the answer's first text. A turn that ends before that
// leaves the chat as it was. So the messages on the screen are always those that the model gets.

import { button, byId, element, percent, setText } from "./dom.js";
import { blankChat, forgetChat, readChats, storeChat, tabStore, watchOtherTabs } from "./history.js";
import { follow, showMessages, spokenText } from "./messages.js";
import { complete, explain } from "./server.js";

const OPEN_ITEM = "preheat.open";
const SAVE_DELAY_MS = 1000;
/** A growing answer is drawn no more often, because the browser may share its cores with the model. */
const DRAW_DELAY_MS = 60;
const TITLE_CHARACTERS = 80;
/** This much text fills the field at its greatest height. */
const FIELD_CHARACTERS = 4000;

const field = byId("message");
const hasTouchKeyboard = matchMedia("(pointer: coarse)").matches;
const chats = new Map(readChats().map((chat) => [chat.id, chat]));
const unsaved = new Set();
let current;
let saveTimer;
let drawTimer;

const newestFirst = () => [...chats.values()].sort((left, right) => right.updated - left.updated);
const messagesOf = (chat) => chat.turn?.messages ?? chat.messages;
const isUnused = (chat) => messagesOf(chat).length === 0 && !chat.draft;
const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const titleOf = (chat) => (messagesOf(chat)[0]?.content ?? chat.draft).slice(0, TITLE_CHARACTERS).trim() || "New chat";

/** The text that is in no stored message yet. */
function draftOf({ turn, draft, messages }) {
  return turn && turn.messages !== messages ? joined(turn.typed, draft) : draft;
}

function save() {
  clearTimeout(saveTimer);
  saveTimer = undefined;
  for (const chat of unsaved) {
    if (!chats.has(chat.id) || storeChat({ ...chat, draft: draftOf(chat) })) unsaved.delete(chat);
  }
  const failure = "The browser's storage is full or turned off, so the latest messages will not survive a reload.";
  setText(byId("storage"), unsaved.size ? failure : "Chats are kept in this browser.");
  byId("storage").classList.toggle("failed", unsaved.size > 0);
}

function saveSoon(chat) {
  unsaved.add(chat);
  saveTimer ??= setTimeout(save, SAVE_DELAY_MS);
}

function fitField() {
  byId("sizer").dataset.text = field.value.slice(0, FIELD_CHARACTERS);
}

function drawMessages() {
  clearTimeout(drawTimer);
  drawTimer = undefined;
  showMessages(messagesOf(current), current.turn?.activity, { edit, retry });
}

function drawList() {
  const focused = document.activeElement.dataset.place;
  const row = (chat) => {
    const title = button("button.title", titleOf(chat), () => choose(chat));
    title.setAttribute("aria-current", chat === current);
    title.dataset.place = `open ${chat.id}`;
    const remover = button("button.quiet", "✕", () => confirm(`Delete “${titleOf(chat)}”?`) && remove(chat));
    remover.setAttribute("aria-label", `Delete ${titleOf(chat)}`);
    remover.dataset.place = `delete ${chat.id}`;
    return element("li", title, remover);
  };
  byId("chats").replaceChildren(...newestFirst().map(row));
  [...byId("chats").querySelectorAll("button")].find(({ dataset }) => dataset.place === focused)?.focus();
}

function draw() {
  if (field.value !== current.draft) field.value = current.draft;
  if (byId("system").value !== current.system) byId("system").value = current.system;
  if (!current.turn && document.activeElement === byId("stop")) focusField();
  byId("stop").hidden = !current.turn;
  byId("send").setAttribute("aria-disabled", Boolean(current.turn));
  setText(byId("system-start"), current.system.slice(0, 2 * TITLE_CHARACTERS));
  setText(byId("error"), current.error ?? "");
  fitField();
  drawMessages();
  drawList();
}

/** On a phone that would cover half of the chat with the keyboard. */
function focusField() {
  if (!hasTouchKeyboard) field.focus();
}

function open(chat) {
  current = chat;
  chats.set(chat.id, chat);
  tabStore.set(OPEN_ITEM, chat.id);
  draw();
  follow();
}

function choose(chat) {
  byId("chat").dispatchEvent(new Event("chosen"));
  open(chat);
  focusField();
}

function remove(chat) {
  chat.turn?.controller.abort();
  chats.delete(chat.id);
  forgetChat(chat);
  save();
  open(chats.get(current.id) ?? newestFirst()[0] ?? blankChat(""));
  byId("new-chat").focus();
}

function requestFor({ system }, messages) {
  const first = system.trim() ? [{ role: "system", content: system }] : [];
  const onWire = ({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined });
  return { model: byId("model").value, messages: [...first, ...messages.map(onWire)] };
}

/** Adds one chunk of the stream to the chat's turn. */
function receive(chat, { model, choices, prompt_progress: progress, timings }) {
  const { turn } = chat;
  const answer = turn.messages.at(-1);
  const { delta, finish_reason } = choices[0];
  answer.model = model;
  answer.content += delta.content ?? "";
  answer.reasoning += delta.reasoning_content ?? "";
  if (finish_reason) answer.ending = finish_reason;
  if (timings) answer.timings = { tokens: timings.predicted_n, perSecond: timings.predicted_per_second };
  if (progress) turn.activity = `Reading the chat: ${percent(progress.processed, progress.total)}`;
  if (answer.content || answer.reasoning || finish_reason) {
    turn.activity = "Writing…";
    chat.messages = turn.messages;
    saveSoon(chat);
  }
  if (chat === current) drawTimer ??= setTimeout(drawMessages, DRAW_DELAY_MS);
}

/** Has the model answer `messages`. `typed` is what to put back into the field if no answer comes. */
async function ask(chat, messages, typed) {
  // This ending is the one that is stored meanwhile, and so the one that a reload finds.
  const answer = { role: "assistant", content: "", reasoning: "", ending: "interrupted" };
  const controller = new AbortController();
  chat.turn = { messages: [...messages, answer], typed, controller, activity: "Waiting for the model…" };
  chat.error = undefined;
  chat.updated = Date.now();
  saveSoon(chat);
  draw();
  follow();
  focusField();
  setText(byId("announcement"), "Waiting for the answer.");
  try {
    for await (const chunk of complete(requestFor(chat, messages), controller.signal)) receive(chat, chunk);
  } catch (error) {
    if (controller.signal.aborted) answer.ending = "stopped";
    else chat.error = explain(error);
  }
  chat.draft = draftOf(chat);
  chat.turn = undefined;
  unsaved.add(chat);
  save();
  draw();
  if (chat === current) setText(byId("announcement"), spokenText(answer));
}

function send() {
  const typed = current.draft;
  if (current.turn || !typed.trim()) return;
  current.draft = "";
  ask(current, [...current.messages, { role: "user", content: typed }], typed);
}

function retry() {
  ask(current, current.messages.slice(0, -1), "");
}

/** Takes the last question back into the field, and drops its answer. A second click must not take another. */
function edit({ detail: clicks }) {
  if (clicks > 1) return;
  current.draft = joined(current.messages.at(-2).content, current.draft);
  current.messages = current.messages.slice(0, -2);
  current.error = undefined;
  saveSoon(current);
  draw();
  field.focus();
}

function stop() {
  current.turn?.controller.abort();
}

/** What this tab is still working on wins over what another tab has stored. */
function takeFromOtherTab(id, stored) {
  const own = chats.get(id);
  if (own && (own.turn || unsaved.has(own))) return;
  if (stored) chats.set(id, Object.assign(own ?? {}, stored));
  else chats.delete(id);
  if (!chats.has(current.id)) open(newestFirst()[0] ?? blankChat(""));
  else if (own === current) draw();
  else drawList();
}

export function startChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  field.onkeydown = (event) => {
    // Safari ends a composition before it reports the Enter that did so, and gives that the code 229.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    send();
  };
  field.oninput = () => {
    current.draft = field.value;
    fitField();
    saveSoon(current);
  };
  byId("system").oninput = ({ target }) => {
    current.system = target.value;
    saveSoon(current);
    draw();
  };
  byId("stop").onclick = stop;
  byId("chat").onkeydown = ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) stop();
  };
  byId("new-chat").onclick = () => choose(newestFirst().find(isUnused) ?? blankChat(current.system));
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save);
  watchOtherTabs(takeFromOtherTab);
  open(chats.get(tabStore.get(OPEN_ITEM)) ?? newestFirst()[0] ?? blankChat(""));
  save();
}
