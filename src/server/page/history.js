// The chats, which the browser keeps. Each is an item of its own, so that two tabs do not overwrite each other's.
//
// A chat has an `id`, the time at which it was `updated`, a `system` prompt, the `draft` in its field, and `messages`.
// A message has a `role` and `content`. An answer also has `reasoning`, an `ending`, a `model`, and may have `timings`.

const PREFIX = "preheat.chat.";

/** A browser may forbid storage, or have no room left in it. `set` says whether it worked, and `null` removes. */
function store(name) {
  const attempt = (work, otherwise) => {
    try {
      return work(window[name]);
    } catch {
      return otherwise;
    }
  };
  const write = (storage, item, text) => {
    if (text === null) storage.removeItem(item);
    else storage.setItem(item, text);
    return true;
  };
  return {
    items: () => attempt(Object.keys, []),
    get: (item) => attempt((storage) => storage.getItem(item), null),
    set: (item, text) => attempt((storage) => write(storage, item, text), false),
  };
}

const lastingStore = store("localStorage");
/** What this holds survives a reload, but not the closing of the tab. */
export const tabStore = store("sessionStorage");

/** The stored chat, or `null` if the item is gone or is not a chat. */
function read(item) {
  try {
    const chat = JSON.parse(lastingStore.get(item));
    const texts = [chat.system, chat.draft, ...chat.messages.map(({ content }) => content)];
    return PREFIX + chat.id === item && texts.every((text) => typeof text === "string") ? chat : null;
  } catch {
    return null;
  }
}

export function readChats() {
  const items = lastingStore.items().filter((item) => item.startsWith(PREFIX));
  return items.map(read).filter(Boolean);
}

export function blankChat(system) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, updated: Date.now(), system, draft: "", messages: [] };
}

/** Returns whether the browser took it. */
export function storeChat({ id, updated, system, draft, messages }) {
  return lastingStore.set(PREFIX + id, JSON.stringify({ id, updated, system, draft, messages }));
}

export function forgetChat({ id }) {
  lastingStore.set(PREFIX + id, null);
}

/** Calls `handle(id, chat)` when another tab changes a chat. `chat` is `null` if it was deleted. */
export function watchOtherTabs(handle) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) handle(key.slice(PREFIX.length), read(key));
  });
}
