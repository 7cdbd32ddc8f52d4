// A row for each layer and a column for each expert. Hue is where the expert is, and strength how often it is picked.

import { byId, freshContext, redrawOnChange, setText, themeColour } from "./dom.js";

const HEIGHT = 200;
const ROW_HEIGHTS = { least: 3, most: 18 };
const UNPICKED_STRENGTH = 0.07;
const UNCOUNTED_STRENGTH = 0.35;
const FULL_STRENGTH_QUANTILE = 0.99; // so that a few favourites do not wash out the rest
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export class HeatMap {
  #canvas;
  #rows = [];
  #experts = 0;
  #fullShare = 1;
  #cursor = null; // [layer, expert]

  constructor(canvas) {
    this.#canvas = canvas;
    redrawOnChange(canvas, () => this.#draw());
    canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
      const [down, across] = [offsetY / canvas.clientHeight, offsetX / canvas.clientWidth];
      this.#point([down * this.#rows.length, across * this.#experts]);
    });
    canvas.addEventListener("focus", () => this.#point(this.#cursor ?? [0, 0]));
    for (const leaving of ["pointerleave", "blur"]) canvas.addEventListener(leaving, () => this.#point(null));
    canvas.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(ARROWS, event.key)) return;
      event.preventDefault();
      this.#point(ARROWS[event.key].map((step, axis) => (this.#cursor?.[axis] ?? 0) + step));
    });
  }

  show(layers, heat) {
    this.#rows = layers.map(({ on_gpu: places }, layer) => {
      const total = heat[layer].reduce((sum, picks) => sum + picks, 0);
      const shares = heat[layer].map((picks) => picks / total || 0);
      return { places, shares, uncounted: total === 0 && !places.includes("0") };
    });
    this.#experts = Math.max(0, ...this.#rows.map((row) => row.shares.length));
    const picked = Float64Array.from(this.#rows.flatMap((row) => [...row.shares.filter((share) => share > 0)])).sort();
    this.#fullShare = picked[Math.floor(FULL_STRENGTH_QUANTILE * picked.length)] ?? 1;
    const rowHeight = clamp(Math.round(HEIGHT / layers.length), ROW_HEIGHTS.least, ROW_HEIGHTS.most);
    this.#canvas.style.height = `${rowHeight * layers.length}px`;
    byId("heat-card").hidden = layers.length === 0;
    setText("heat-shape", `${layers.length} layers down, ${this.#experts} experts across`);
    this.#point(this.#cursor);
  }

  #point(cell) {
    this.#cursor = null;
    if (cell && this.#rows.length > 0) {
      const layer = clamp(Math.floor(cell[0]), 0, this.#rows.length - 1);
      this.#cursor = [layer, clamp(Math.floor(cell[1]), 0, this.#rows[layer].shares.length - 1)];
    }
    setText("heat-cell", this.#cursor ? this.#describe(...this.#cursor) : "Point at an expert for its share");
    this.#draw();
  }

  #describe(layer, expert) {
    const { places, shares, uncounted } = this.#rows[layer];
    const name = `Layer ${layer}, expert ${expert}`;
    if (uncounted) return `${name}: the whole layer is on the GPU, where picks are not counted`;
    const share = `${(100 * shares[expert]).toFixed(1)}%`;
    return `${name}: ${share} of the layer’s picks, ${places[expert] === "1" ? "on the GPU" : "in RAM"}`;
  }

  #draw() {
    const context = freshContext(this.#canvas);
    const [width, height] = [this.#canvas.width / this.#experts, this.#canvas.height / this.#rows.length];
    const gap = Math.min(width, height) >= 6 ? 1 : 0;
    // Whole pixels keep the edges sharp. Cells narrower than one blend instead.
    const left = (expert) => (width < 1 ? expert * width : Math.round(expert * width));
    const top = (layer) => Math.round(layer * height);
    const box = (layer, expert) => {
      const [x, y] = [left(expert), top(layer)];
      return [x, y, left(expert + 1) - x - gap, top(layer + 1) - y - gap];
    };

    for (const [place, colour] of [["0", "cpu"], ["1", "gpu"]]) {
      context.fillStyle = themeColour(colour);
      this.#rows.forEach(({ places, shares, uncounted }, layer) => {
        shares.forEach((share, expert) => {
          if (places[expert] !== place) return;
          const strength = UNPICKED_STRENGTH + (1 - UNPICKED_STRENGTH) * Math.min(share / this.#fullShare, 1);
          context.globalAlpha = uncounted ? UNCOUNTED_STRENGTH : strength;
          context.fillRect(...box(layer, expert));
        });
      });
    }
    if (!this.#cursor) return;
    Object.assign(context, { globalAlpha: 1, strokeStyle: themeColour("text"), lineWidth: 1.5 * devicePixelRatio });
    context.strokeRect(...box(...this.#cursor));
  }
}
