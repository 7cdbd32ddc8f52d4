export const byId = (id) => document.getElementById(id);

// Strings among the children become text, never markup.
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Screen readers announce every write to a live region, and a write drops the selection.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Clears a canvas and gives it one pixel for each of the screen's.
export function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  return canvas.getContext("2d");
}

export function redrawOnChange(canvas, draw) {
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
