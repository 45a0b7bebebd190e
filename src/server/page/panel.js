// The figures around the map: speeds, where the time went, the tiers, and the memory in use beside its plan.

import { byId, count, element, percent, setChildren, setText, size } from "./dom.js";
import { tierColour } from "./map.js";

const FIRST_CARD = 2;

/** `colour` is a variable of the style sheet. */
function swatch(colour, share) {
  const made = element("i");
  made.style.background = `var(${colour})`;
  if (share !== undefined) made.style.flex = `0 0 ${100 * share}%`;
  return made;
}

function drawFigures({ timings, uses, hits, disk_bytes, running, waiting }) {
  const speed = (name) => (timings ? `${timings[`${name}_per_second`].toFixed(1)} tok/s` : "–");
  const figures = [
    ["Decode", speed("predicted"), "In the last answer"],
    ["Prefill", speed("prompt"), "In the last answer"],
    ["Hit rate", uses ? percent(hits, uses, 1) : "–", "The uses of an expert that found it in memory"],
    ["Disk reads", size(disk_bytes), "Weights read since the load began"],
    ["Requests", waiting ? `${running}, ${waiting} waiting` : `${running}`, "Those that are being computed"],
  ];
  const entry = ([name, text, title]) =>
    Object.assign(element("div", element("dt", name), element("dd", text)), { title });
  setChildren(byId("figures"), figures.map(entry));
}

/** "Other" is mostly routing, paging and sampling. */
function timeParts({ total, cpu, gpu, link, disk }, hasCards) {
  const onCards = [["GPU compute", gpu, tierColour(FIRST_CARD)], ["link", link, "--link-wait"]];
  return [
    [hasCards ? "CPU compute" : "compute", cpu, "--ram"],
    ...(hasCards ? onCards : []),
    ["disk", disk, "--disk"],
    ["other", Math.max(0, total - cpu - gpu - link - disk), "--line"],
  ];
}

function drawTime({ seconds, tiers, running }) {
  const total = seconds?.total;
  const parts = total ? timeParts(seconds, tiers.length > FIRST_CARD) : [];
  const span = total && `${total.toFixed(total < 1 ? 2 : 1)} s of ${running ? "work so far" : "the latest work"}`;
  setText(byId("time-total"), span || "shown once the model has worked");
  setChildren(byId("time-bar"), parts.map(([, part, colour]) => swatch(colour, part / total)));
  const entry = ([name, part, colour]) => element("li", swatch(colour), `${name} ${percent(part, total)}`);
  setChildren(byId("time-legend"), parts.map(entry));
}

function drawTiers({ tiers }) {
  const entry = ({ name, experts, bytes }, tier) =>
    element("li", swatch(tierColour(tier)), `${name}: ${count(experts)} `, element("small", `(${size(bytes)})`));
  setChildren(byId("tiers"), tiers.some(({ experts }) => experts) ? tiers.map(entry) : []);
}

function meter(name, usedBytes, { total_bytes, budget_bytes }, colour) {
  const text = ` ${size(usedBytes)} in use, ${size(total_bytes)} planned, budget ${size(budget_bytes)}`;
  const whole = Math.max(usedBytes, budget_bytes);
  const unused = swatch(colour, Math.max(0, total_bytes - usedBytes) / whole);
  unused.style.opacity = 0.3;
  return [element("p", element("b", name), text), element("div.bar", swatch(colour, usedBytes / whole), unused)];
}

/** A card's memory is allocated at the start. What is not in use of it is the room for experts that is still empty. */
function drawMemory({ resident_bytes, tiers }, plan) {
  if (!plan) return setChildren(byId("memory"), [element("p", element("b", "RAM"), ` ${size(resident_bytes)} in use`)]);
  const cards = plan.gpus.map((card, index) => {
    const emptyBytes = Math.max(0, card.expert_bytes - (tiers[FIRST_CARD + index]?.bytes ?? 0));
    return meter(card.device, card.total_bytes - emptyBytes, card, tierColour(FIRST_CARD + index));
  });
  setChildren(byId("memory"), [...cards.flat(), ...meter("RAM", resident_bytes, plan.host, "--ram")]);
}

/** `props` is the answer of /props, if the model is loaded. */
export function showPlan(props) {
  const plan = props?.plan;
  byId("plan-fold").hidden = !plan;
  const shape = plan && `context ${count(plan.context)}, sequences ${props.total_slots}, threads ${plan.threads}`;
  setText(byId("shape"), shape ?? "");
  const itemRow = ({ name, why, bytes }) =>
    element("tr", element("td", name, element("small", why ?? "")), element("td", size(bytes)));
  const rows = (device) => [
    element("tr", element("th", device.device ?? "RAM"), element("th", size(device.total_bytes))),
    ...device.items.map(itemRow),
  ];
  setChildren(byId("plan"), plan ? [...plan.gpus, plan.host].flatMap(rows) : []);
}

export function showFigures(residency, props) {
  drawFigures(residency);
  drawTime(residency);
  drawTiers(residency);
  drawMemory(residency, props?.plan);
}
