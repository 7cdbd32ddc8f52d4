// The cards beside the chat.

import { bar, labelledBars, legend } from "./breakdown.js";
import { byId, element, setText } from "./dom.js";
import { bytes, count, figure, percent } from "./format.js";
import { HeatMap } from "./heat-map.js";
import { Recent, busySeconds, floorSpeedOf, speedOf } from "./recent.js";
import { SpeedChart } from "./speed-chart.js";

const MEMORY_ITEMS = {
  dense_weights: { name: "Dense weights", colour: "blue" },
  experts: { name: "Experts", colour: "cpu" },
  attention_state: { name: "Attention state", colour: "gpu" },
  activations: { name: "Activations", colour: "yellow" },
  prefix_cache: { name: "Prefix cache", colour: "violet" },
  reserve: { name: "Reserve", colour: "grey" },
};

const recent = new Recent();
const speedChart = new SpeedChart(byId("speed-chart"));
const heatMap = new HeatMap(byId("heat-map"));
let shown = "";

const note = (text) => element("p", { className: "note" }, [text]);

function showSpeed(reading) {
  for (const phase of ["decode", "prefill"]) {
    const work = recent.work(phase);
    const [speed, floor] = [speedOf(work), floorSpeedOf(work)];
    setText(`${phase}-speed`, figure(speed));
    setText(`${phase}-floor`, Number.isFinite(floor) ? `${percent(speed / floor)} of ${figure(floor)}` : "");
  }
  speedChart.show(recent.intervals.decode);
  setText(
    "floor-note",
    "floor_seconds" in reading.decode
      ? "The floor (dashed) is the speed if a step took only the time to read or multiply its weights."
      : "There is no floor yet. The machine is measured for it when no request is running.",
  );
}

function showTime(reading) {
  const columns = ["Decode", "Prefill"];
  const phases = [recent.work("decode"), recent.work("prefill")];
  const perStep = (seconds) => phases.map((work) => (1000 * seconds(work)) / work.steps);
  const part = (name, seconds, colour) => ({ name, colour, values: perStep(seconds) });
  const rest = (work) => Math.max(work.seconds - work.cpu_expert_seconds, 0);
  const parts = [
    reading.layers.length > 0 && part("Experts on the CPU", (work) => work.cpu_expert_seconds, "cpu"),
    reading.gpu ? part("Waiting for the GPU", rest, "gpu") : part("Attention and dense", rest, "blue"),
    part("Between steps", (work) => work.between_seconds, "grey"),
  ].filter(Boolean);
  const footer = [part("Total", busySeconds), part("Floor", (work) => work.floor_seconds)];
  byId("time").replaceChildren(...labelledBars(columns, parts), legend(columns, parts, figure, footer));
}

function hitsOf(reading) {
  const work = recent.work("decode");
  if (reading.layers.length === 0) return [note("This model is dense: it has no routed experts.")];
  if (!reading.gpu) {
    const [each, rate] = [work.tokens, work.cpu_expert_seconds].map((divisor) => bytes(work.cpu_bytes / divisor));
    const traffic = work.cpu_bytes > 0 ? `: ${each} a token, at ${rate}/s` : "";
    return [note(`There is no GPU to hit, so the CPU reads every expert from RAM${traffic}.`)];
  }
  const part = (name, colour, total) => ({ name, colour, values: [total / work.expert_bytes, total / work.tokens] });
  const parts = [
    part("Already on the GPU", "gpu", work.expert_bytes - work.missed_bytes),
    part("Sent over PCIe", "violet", Math.max(work.missed_bytes - work.cpu_bytes, 0)),
    part("Run on the CPU", "cpu", work.cpu_bytes),
  ];
  const rate = element("b", { id: "hit-rate" }, [percent(parts[0].values[0])]);
  return [
    element("div", { className: "bar-row" }, [rate, bar(parts, 0)]),
    legend(["Share", "A token"], parts, (value, column) => [percent, bytes][column](value)),
  ];
}

function guessesOf() {
  const { guesses, right_guesses: right } = recent.work("decode");
  return guesses > 0 ? [note(`Of the picks guessed before attention, ${percent(right / guesses)} were right.`)] : [];
}

function draftsOf({ rounds, checked, accepted }) {
  if (checked === 0) return [];
  const length = (1 + accepted / rounds).toFixed(2);
  return [note(`With drafts, a step has given ${length} tokens. Of those checked, ${percent(accepted / checked)} were right.`)];
}

function showMemory(reading) {
  const columns = reading.gpu ? ["GPU", "RAM"] : ["RAM"];
  const parts = reading.memory
    .filter((item) => item.ram + item.gpu > 0)
    .map((item) => ({ ...MEMORY_ITEMS[item.name], values: columns.map((place) => item[place.toLowerCase()]) }));
  const totals = columns.map((_, column) => parts.reduce((sum, part) => sum + part.values[column], 0));
  const footer = [{ name: "Total", values: totals }];
  byId("memory").replaceChildren(...labelledBars(columns, parts), legend(columns, parts, bytes, footer));
  setText(
    "pool",
    `Requests hold ${count(reading.used_tokens)} of the attention state’s ${count(reading.pool_tokens)} tokens. ` +
      `The prefix cache keeps ${count(reading.prefix_tokens)} more.`,
  );
}

export function showLive(reading) {
  // Only a step changes the layers. An idle page does nothing, and text in it stays selected.
  const summary = JSON.stringify({ ...reading, layers: null });
  if (summary === shown) return;
  shown = summary;
  recent.take(reading);
  showSpeed(reading);
  showTime(reading);
  showMemory(reading);
  byId("hits").replaceChildren(...hitsOf(reading));
  byId("guesses").replaceChildren(...guessesOf(), ...draftsOf(reading.drafts));
  byId("gpu-scale").hidden = !reading.gpu;
  heatMap.show(reading.layers, recent.heat);
  const devices = [reading.gpu, reading.cpu].filter(Boolean).join(" and ");
  setText("hardware", reading.ranks > 1 ? `${reading.ranks} ranks, the first on ${devices}` : devices);
}
