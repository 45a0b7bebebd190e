// The map of the experts. Its colour is an expert's tier, and its strength is the expert's heat.
//
// Each layer is a band. If its experts are too many for one line, the band has several, so that each can be seen.

import { byId, count, setText } from "./dom.js";

const MIN_CELL_PIXELS = 3;
const MAX_CELL_PIXELS = 18;
/** The map is no higher than this share of its width, unless its cells would be too small. */
const MAX_ASPECT = 0.85;
/** The opacity of an expert that was never used. */
const COLDEST = 0.25;
const CARD_COLOURS = 4;
const HINT = "Stronger is hotter. Point at an expert, or use the arrow keys.";

const frame = byId("map-frame");
const canvas = byId("map");
let map = { layers: [], tiers: [] };
let grid;
/** The row and the number of the expert that is pointed at. */
let pointed;

/** The style sheet's variable for a tier's colour. The tiers are the disk, RAM, and then the cards. */
export function tierColour(tier) {
  return ["--disk", "--ram"][tier] ?? `--card-${(tier - 2) % CARD_COLOURS}`;
}

/** Where the cells lie, in the canvas's own pixels. */
class Grid {
  constructor(layers, experts, width) {
    const [smallest, largest] = [MIN_CELL_PIXELS, MAX_CELL_PIXELS].map((size) => Math.round(size * devicePixelRatio));
    const lines = Math.ceil(experts / Math.max(1, Math.floor(width / smallest)));
    this.experts = experts;
    this.columns = Math.ceil(experts / lines);
    this.cellWidth = width / this.columns;
    const fitting = Math.min(largest, this.cellWidth, (MAX_ASPECT * width) / (layers * lines));
    this.cellHeight = Math.max(smallest, Math.floor(fitting));
    const hairline = Math.ceil(devicePixelRatio);
    this.gap = Math.min(this.cellWidth, this.cellHeight) >= 2 * smallest ? hairline : 0;
    this.bandHeight = lines * this.cellHeight + (lines > 1 ? hairline : 0);
  }

  /** An expert's left, top, width and height. */
  cell(row, expert) {
    const column = expert % this.columns;
    const left = Math.round(column * this.cellWidth);
    const top = row * this.bandHeight + Math.floor(expert / this.columns) * this.cellHeight;
    return [left, top, Math.round((column + 1) * this.cellWidth) - left - this.gap, this.cellHeight - this.gap];
  }

  expertAt(x, y) {
    const lastLine = Math.ceil(this.experts / this.columns) - 1;
    const line = Math.min(lastLine, Math.floor((y % this.bandHeight) / this.cellHeight));
    return [Math.floor(y / this.bandHeight), line * this.columns + Math.floor((Math.floor(x) + 0.5) / this.cellWidth)];
  }
}

function paint() {
  const { layers, tiers } = map;
  const width = Math.round(frame.clientWidth * devicePixelRatio);
  if (layers.length === 0 || width === 0) return;
  grid = new Grid(layers.length, layers[0].tiers.length, width);
  canvas.width = width;
  canvas.height = layers.length * grid.bandHeight;
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const hottest = Math.max(1, ...layers.map(({ heat }) => Math.max(...heat)));
  for (const tier of tiers.keys()) {
    pen.fillStyle = style.getPropertyValue(tierColour(tier));
    layers.forEach((layer, row) => {
      layer.tiers.forEach((itsTier, expert) => {
        if (itsTier !== tier) return;
        pen.globalAlpha = COLDEST + (1 - COLDEST) * Math.sqrt(layer.heat[expert] / hottest);
        pen.fillRect(...grid.cell(row, expert));
      });
    });
  }
  drawCursor();
}

function drawCursor() {
  const [row, expert] = pointed ?? [];
  const layer = map.layers[row];
  const tier = map.tiers[layer?.tiers[expert]];
  byId("cursor").hidden = !tier;
  if (!tier) return setText(byId("pointed"), HINT);
  const [left, top, width, height] = grid.cell(row, expert).map((pixels) => `${pixels / devicePixelRatio}px`);
  Object.assign(byId("cursor").style, { left, top, width, height });
  const name = `Expert ${expert} of layer ${layer.block}`;
  setText(byId("pointed"), `${name}: ${tier.name}, ${layer.heat[expert]} recent uses`);
}

export function showMap({ layers, tiers }) {
  const text = JSON.stringify([layers, tiers]);
  if (text === map.text) return;
  map = { layers, tiers, text };
  frame.hidden = byId("pointed").hidden = layers.length === 0;
  const shape = layers.length && `${count(layers[0].tiers.length)} in each of ${layers.length} layers, the first on top`;
  setText(byId("map-shape"), shape || (tiers.length ? "none in this model" : "shown once the model is loaded"));
  paint();
}

frame.onpointermove = frame.onpointerdown = ({ clientX, clientY }) => {
  const { left, top } = canvas.getBoundingClientRect();
  pointed = grid?.expertAt((clientX - left) * devicePixelRatio, (clientY - top) * devicePixelRatio);
  drawCursor();
};

frame.onpointerleave = ({ pointerType }) => {
  if (pointerType !== "mouse") return;
  pointed = undefined;
  drawCursor();
};

frame.onkeydown = (event) => {
  const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const leaps = { PageUp: [0, -16], PageDown: [0, 16], Home: [0, -Infinity], End: [0, Infinity] };
  const step = steps[event.key] ?? leaps[event.key];
  if (!step || !grid) return;
  event.preventDefault();
  const limits = [map.layers.length, grid.experts];
  pointed = pointed?.map((index, axis) => Math.max(0, Math.min(limits[axis] - 1, index + step[axis]))) ?? [0, 0];
  drawCursor();
  byId("cursor").scrollIntoView({ block: "nearest" });
  // Only a move is read aloud, and not each change of heat.
  setText(byId("pointed-aloud"), byId("pointed").textContent);
};

new ResizeObserver(() => requestAnimationFrame(paint)).observe(byId("panel"));
matchMedia("(prefers-color-scheme: dark)").onchange = paint;
