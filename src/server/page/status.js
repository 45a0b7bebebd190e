// Keeps the page up to date with the server: its models, their state, and whether it answers at all.

import { byId, percent, setChildren, setText } from "./dom.js";
import { tabStore } from "./history.js";
import { showMap } from "./map.js";
import { showFigures, showPlan } from "./panel.js";
import { Refusal, explain, get, post, useKey } from "./server.js";

const BUSY_POLL_MS = 500;
const IDLE_POLL_MS = 1000;
/** A server that takes longer than this counts as hanging. No batch holds these routes up. */
const PATIENCE_MS = 4000;
const MODEL_ITEM = "preheat.model";

const menu = byId("model");
/** The load and state that the list of models and `props` are from. It is unset if they may be out of date. */
let knownLoad;
let props;
/** Why the Load button last failed. */
let loadProblem = "";
let poller;
let timer;

async function listModels(signal) {
  const { data } = await get("v1/models", {}, signal);
  const isLoaded = ({ status }) => status.value === "loaded";
  const chosen = data.find(({ id }) => id === (menu.value || tabStore.get(MODEL_ITEM))) ?? data.find(isLoaded);
  const label = (model) => (data.length > 1 && isLoaded(model) ? `${model.id} (loaded)` : model.id);
  const options = data.map((model) => new Option(label(model), model.id, false, model === chosen));
  setChildren(menu, options);
  menu.hidden = data.length === 0;
  if (data.length === 0) throw new Refusal("This server has no models.");
}

function showProblem(text, needsKey = false) {
  const form = byId("key-form");
  if (!needsKey && form.contains(document.activeElement)) byId("message").focus();
  byId("banner").hidden = !text;
  form.hidden = !needsKey;
  setText(byId("problem"), text);
  if (!needsKey) return;
  byId("key").focus();
  byId("key").select();
}

function showState(state, progress) {
  const isLoading = ["loading", "waking"].includes(state) && progress.total_bytes > 0;
  byId("state").dataset.state = state;
  setText(byId("state"), state === "sleeping" ? "not loaded" : state);
  setText(byId("progress"), isLoading ? percent(progress.bytes, progress.total_bytes) : "");
  byId("load").hidden = state !== "sleeping";
}

async function update(signal) {
  const wasKnown = knownLoad !== undefined;
  if (!wasKnown) await listModels(signal);
  const query = { model: menu.value, autoload: false };
  const residency = await get("residency", { ...query, layers: byId("panel").clientWidth > 0 }, signal);
  const load = `${residency.load_id} ${residency.state}`;
  if (load !== knownLoad) {
    // A server with one model answers to any name, so this may well be another model.
    if (wasKnown) await listModels(signal);
    props = residency.state === "ready" ? await get("props", query, signal) : undefined;
    showPlan(props);
    knownLoad = load;
  }
  if (residency.state === "ready") loadProblem = "";
  showState(residency.state, residency.progress);
  showFigures(residency, props);
  if (residency.layers) showMap(residency);
  return residency;
}

/** Asks the server now, in place of any question that is under way, and then again for as long as the page is seen. */
export async function poll() {
  clearTimeout(timer);
  poller?.abort();
  if (document.hidden) return;
  const own = (poller = new AbortController());
  timer = setTimeout(() => own.abort("late"), PATIENCE_MS);
  const { residency, error } = await update(own.signal).then(
    (residency) => ({ residency }),
    (error) => ({ error }),
  );
  if (own.signal.aborted && own.signal.reason !== "late") return;
  clearTimeout(timer);
  document.body.classList.toggle("stale", Boolean(error));
  if (error) {
    knownLoad = undefined;
    showState(error.needsKey ? "locked" : "unavailable");
    showProblem(error.needsKey ? error.message : `${explain(error)} Trying again…`, error.needsKey);
  } else {
    showProblem(loadProblem);
  }
  if (!error?.needsKey) timer = setTimeout(poll, residency?.running ? BUSY_POLL_MS : IDLE_POLL_MS);
}

function pollAfresh() {
  knownLoad = undefined;
  poll();
}

export function startStatus() {
  menu.onchange = () => {
    tabStore.set(MODEL_ITEM, menu.value);
    loadProblem = "";
    pollAfresh();
  };
  byId("load").onclick = async () => {
    loadProblem = await post("models/load", { model: menu.value }).then(() => "", explain);
    poll();
  };
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    useKey(byId("key").value);
    setText(byId("problem"), "Checking the key…");
    poll();
  };
  document.addEventListener("visibilitychange", pollAfresh);
  poll();
}
