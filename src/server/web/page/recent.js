// Turns the totals of /live into what happened lately. Idle time does not count, so the last figures stay on show.

const KEPT_INTERVALS = 120;
const AVERAGED_SECONDS = 3;
const HEAT_HALF_LIFE_TOKENS = 256;

const hasFloor = (reading) => "floor_seconds" in reading.decode;
const tokensOf = (reading) => (reading ? reading.decode.tokens + reading.prefill.tokens : 0);
const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value, name)]));

export const busySeconds = (work) => work.seconds + work.between_seconds;
export const speedOf = (work) => work.tokens / busySeconds(work);
export const floorSpeedOf = (work) => work.tokens / work.floor_seconds;

export class Recent {
  #last = null;

  intervals = { decode: [], prefill: [] }; // between readings, where steps ran; oldest first
  heat = []; // picks by layer and expert, fading with every token

  take(reading) {
    // A first interval reaches back to the server's start, which is also the only one that a new floor is known for.
    if (reading.started !== this.#last?.started || hasFloor(reading) !== hasFloor(this.#last)) {
      this.#last = null;
      this.intervals = { decode: [], prefill: [] };
      this.heat = reading.layers.map((layer) => new Float64Array(layer.picks.length));
    }
    for (const [phase, intervals] of Object.entries(this.intervals)) {
      const work = mapValues(reading[phase], (total, name) => total - (this.#last?.[phase][name] ?? 0));
      if (work.steps > 0) intervals.push(work);
      if (intervals.length > KEPT_INTERVALS) intervals.shift();
    }
    const fading = 0.5 ** ((tokensOf(reading) - tokensOf(this.#last)) / HEAT_HALF_LIFE_TOKENS);
    reading.layers.forEach(({ picks }, layer) => {
      const [heat, before] = [this.heat[layer], this.#last?.layers[layer].picks];
      // The counts wrap around at 32 bits.
      const added = picks.map((total, expert) => (total - (before?.[expert] ?? 0)) >>> 0);
      added.forEach((count, expert) => (heat[expert] = heat[expert] * fading + count));
    });
    this.#last = reading;
  }

  // The last few seconds of "decode" or "prefill" steps. It is empty before the first, and sums with it are NaN.
  work(phase) {
    let sum = {};
    for (const work of this.intervals[phase].toReversed()) {
      sum = mapValues(work, (value, name) => value + (sum[name] ?? 0));
      if (busySeconds(sum) >= AVERAGED_SECONDS) break;
    }
    return sum;
  }
}
