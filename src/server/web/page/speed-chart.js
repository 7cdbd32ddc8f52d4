// Decode speed over the recent intervals, under a dashed line for the floor.

import { freshContext, redrawOnChange, themeColour } from "./dom.js";
import { count } from "./format.js";
import { floorSpeedOf, speedOf } from "./recent.js";

const MARGIN = { left: 40, top: 7, bottom: 7 };

// The first of 2, 4, 6, 8, 10, 20, 40... that is no less, so that its half is whole too.
function roundUp(value) {
  const unit = 2 * 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return Math.max(Math.ceil(value / unit), 1) * unit;
}

export class SpeedChart {
  #canvas;
  #intervals = [];

  constructor(canvas) {
    this.#canvas = canvas;
    redrawOnChange(canvas, () => this.#draw());
  }

  show(intervals) {
    this.#intervals = intervals.length === 1 ? [intervals[0], intervals[0]] : intervals;
    this.#draw();
  }

  #draw() {
    const context = freshContext(this.#canvas);
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const [speeds, floors] = [speedOf, floorSpeedOf].map((of) => this.#intervals.map(of).filter(Number.isFinite));
    const top = roundUp(1.05 * Math.max(9, ...speeds, ...floors));
    const x = (share) => MARGIN.left + share * (width - MARGIN.left);
    const y = (speed) => MARGIN.top + (1 - speed / top) * (height - MARGIN.top - MARGIN.bottom);
    const stroke = (values, colour, lineWidth) => {
      context.beginPath();
      values.forEach((value, at) => context.lineTo(x(at / (values.length - 1)), y(value)));
      Object.assign(context, { strokeStyle: themeColour(colour), lineWidth }).stroke();
    };

    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
    Object.assign(context, { fillStyle: themeColour("faint"), lineJoin: "round" });
    for (const level of [0, top / 2, top]) {
      stroke([level, level], "line", 1);
      context.fillText(count(level), MARGIN.left - 6, y(level));
    }

    stroke(speeds, "accent", 2);
    context.lineTo(width, y(0));
    context.lineTo(MARGIN.left, y(0));
    Object.assign(context, { fillStyle: themeColour("accent"), globalAlpha: 0.12 }).fill();

    context.globalAlpha = 1;
    context.setLineDash([5, 4]);
    stroke(floors, "faint", 1.5);
  }
}
