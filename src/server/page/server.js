// Calls to the server. All paths are relative, so that the page also works under a prefix.

import { count } from "./dom.js";
import { tabStore } from "./history.js";

const KEY_ITEM = "preheat.key";

let key = tabStore.get(KEY_ITEM) ?? "";

/** The server's answer to a request that it did not carry out. Any other error means that there was no answer. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.needsKey = status === 401;
  }
}

export function useKey(text) {
  key = text.trim();
  tabStore.set(KEY_ITEM, key);
}

const keyRefusal = () => new Refusal(key ? "That key is wrong." : "This server needs an API key.", 401);

function refusal({ message, code, n_prompt_tokens, n_ctx }, status) {
  if (code === "context_length_exceeded") {
    const lengths = `This chat has ${count(n_prompt_tokens)} tokens, and the context holds ${count(n_ctx)}.`;
    return new Refusal(`${lengths} Shorten the message, start a new chat, or give the server a larger -c.`, status);
  }
  return new Refusal(`The server says: ${message}`, status);
}

async function call(path, options) {
  // No key has other characters, and a browser would not send them.
  if (/[^ -~]/.test(key)) throw keyRefusal();
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  if (response.status === 401) throw keyRefusal();
  // A proxy's error is not JSON.
  const body = await response.json().catch(() => null);
  throw refusal(body?.error?.message ? body.error : { message: `HTTP ${response.status}` }, response.status);
}

export async function get(path, query, signal) {
  return (await call(`${path}?${new URLSearchParams(query)}`, { signal })).json();
}

export function post(path, body, signal) {
  return call(path, { method: "POST", body: JSON.stringify(body), signal });
}

/** The chunks of a streamed chat completion. */
export async function* complete(request, signal) {
  const response = await post("v1/chat/completions", { ...request, stream: true, return_progress: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("the stream ended early");
}

export function explain(error) {
  return error instanceof Refusal ? error.message : "The server does not answer.";
}
