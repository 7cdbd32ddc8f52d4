const NOTHING = "–";

export const count = (value) => Math.round(value).toLocaleString("en-US");

// Three digits, or all those before the point.
export function figure(value) {
  if (!Number.isFinite(value)) return NOTHING;
  return value >= 99.95 ? count(value) : value.toFixed(value >= 9.995 ? 1 : 2);
}

export const percent = (share) => (Number.isFinite(share) ? `${count(100 * share)}%` : NOTHING);

export function bytes(value) {
  if (!(value > 0)) return NOTHING;
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 1), 4);
  return `${figure(value / 1000 ** power)} ${"kMGT"[power - 1]}B`;
}
