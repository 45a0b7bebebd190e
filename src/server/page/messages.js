// Shows a chat's messages, and follows a growing answer for as long as the reader stays at the end.

import { button, byId, copyButton, count, element, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";

/** What is said under an answer that did not end by itself. */
const ENDINGS = {
  length: "Cut off: the answer reached the limit of tokens or of the context.",
  stopped: "Stopped before the end.",
  interrupted: "Interrupted before the end.",
};
/** A reader who is this near the end counts as being there. */
const END_SLACK_PIXELS = 3;

const log = byId("log");
const list = byId("messages");
const views = new WeakMap();
let isFollowing = true;
let lastTop = 0;

class QuestionView {
  #edit;

  constructor({ content }, actions) {
    this.#edit = button("button.quiet", "Edit", actions.edit);
    const text = Object.assign(element("div.text", content), { dir: "auto" });
    this.node = element("article.user", element("h2.unseen", "You"), text, element("footer", this.#edit));
  }

  update({ mayChange }) {
    this.#edit.hidden = !mayChange;
  }
}

class AnswerView {
  #message;
  #retry;
  #shownContent = "";
  #markdown = new MarkdownView();
  #summary = element("summary");
  #reasoning = document.createTextNode("");
  #fold = element("details.reasoning", this.#summary, element("div", this.#reasoning));
  #ending = element("p.ending");
  #note = element("small");
  #copy = copyButton(() => this.#message.content);

  constructor(message, actions) {
    this.#message = message;
    this.#retry = button("button.quiet", "Retry", actions.retry);
    this.#markdown.node.dir = "auto";
    // Whoever unfolds reasoning that has ended wants to read it from its start.
    this.#summary.onclick = () => {
      if (message.content && !this.#fold.open) isFollowing = false;
    };
    const footer = element("footer", this.#note, this.#copy, this.#retry);
    const parts = [element("h2.unseen", "Answer"), this.#fold, this.#markdown.node, this.#ending, footer];
    this.node = element("article.assistant", parts);
  }

  /** `activity` says what the server is doing, if this answer is under way. */
  update({ mayChange, activity }) {
    const { content, reasoning = "", ending, model, timings } = this.#message;
    if (content !== this.#shownContent) this.#markdown.show(content);
    this.#shownContent = content;
    this.#fold.hidden = !reasoning.trim();
    this.#reasoning.appendData(reasoning.trimStart().slice(this.#reasoning.length));
    setText(this.#summary, activity && !content ? "Reasoning…" : "Reasoning");
    setText(this.#ending, activity ? "" : (ENDINGS[ending] ?? (content ? "" : "The answer is empty.")));
    const speed = timings && `${count(timings.tokens)} tokens at ${timings.perSecond.toFixed(1)} tok/s`;
    setText(this.#note, activity ?? [model, speed].filter(Boolean).join(" · "));
    this.#copy.hidden = Boolean(activity) || !content;
    this.#retry.hidden = !mayChange;
    this.node.setAttribute("aria-busy", Boolean(activity));
  }
}

/** `activity` is that of the last message, if it is under way. `actions` has `edit` and `retry`, for the last turn. */
export function showMessages(messages, activity, actions) {
  messages.forEach((message, index) => {
    if (!views.has(message)) {
      views.set(message, new (message.role === "user" ? QuestionView : AnswerView)(message, actions));
    }
    const view = views.get(message);
    const isLast = index === messages.length - 1;
    view.update({ mayChange: !activity && index >= messages.length - 2, activity: isLast ? activity : undefined });
    if (list.children[index] !== view.node) list.insertBefore(view.node, list.children[index] ?? null);
  });
  while (list.children.length > messages.length) list.lastChild.remove();
}

/** An answer as it is shown, without Markdown's marks, for a screen reader. */
export function spokenText(answer) {
  const parts = views.get(answer)?.node.querySelectorAll(".text, .ending") ?? [];
  return [...parts].map(({ innerText }) => innerText).join("\n");
}

export function follow() {
  isFollowing = true;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
  byId("latest").hidden = true;
}

log.onscroll = () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= END_SLACK_PIXELS;
  // Text that arrives also moves the end away, so only a move upwards ends the following.
  if (isAtEnd || log.scrollTop < lastTop) isFollowing = isAtEnd;
  lastTop = log.scrollTop;
  byId("latest").hidden = isFollowing;
};

byId("latest").onclick = () => {
  follow();
  log.focus();
};

const resizes = new ResizeObserver(() => isFollowing && follow());
resizes.observe(log);
resizes.observe(list);
