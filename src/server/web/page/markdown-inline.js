// Markdown within a line or paragraph. Nothing is searched twice at one depth, so the time is linear in the text.

import { element } from "./dom.js";

const MAX_DEPTH = 4;
const START = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>\bhttps?:\/\/[^\s<>()[\]`]{0,2000}[\w/=])/,
    /(?<marker>`+|\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const EMPHASIS = new Map([
  ["*", { tags: ["em"], closer: /(?<![\s*\\])\*(?!\*)/g }],
  ["**", { tags: ["strong"], closer: /(?<![\s\\])\*\*(?!\*)/g }],
  ["***", { tags: ["em", "strong"], closer: /(?<![\s\\])\*\*\*(?!\*)/g }],
  ["_", { tags: ["em"], closer: /(?<![\s_\\])_(?![\p{L}\p{N}_])/gu }],
  ["__", { tags: ["strong"], closer: /(?<![\s\\])__(?![\p{L}\p{N}_])/gu }],
  ["~~", { tags: ["del"], closer: /(?<![\s\\])~~/g }],
]);
const TICKS = /`+/g;

function search(pattern, text, from) {
  pattern.lastIndex = from;
  return pattern.exec(text);
}

// Null unless it is http or https. Images come here too, so that no reply can make the browser fetch anything.
function link(target, children) {
  if (!/^https?:\/\//i.test(target) || !URL.canParse(target)) return null;
  const { href } = new URL(target);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

// A list of nodes and strings.
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const lastTicks = new Map(Array.from(text.matchAll(/`+/g), (run) => [run[0], run.index]));
  const neverClosed = new Set();

  // These two return the node and where it ends, or nothing.
  function code(marker, from) {
    if (lastTicks.get(marker) < from || !lastTicks.has(marker)) return null;
    let run = search(TICKS, text, from);
    while (run[0] !== marker) run = TICKS.exec(text);
    return [element("code", {}, [text.slice(from, run.index)]), run.index + marker.length];
  }

  function emphasis(marker, from) {
    const kind = EMPHASIS.get(marker);
    const inWord = /[\p{L}\p{N}]/u.test(text[from - marker.length - 1] ?? "");
    if (!kind || neverClosed.has(marker) || /\s/.test(text[from] ?? " ")) return null;
    if (inWord && (marker[0] === "_" || marker === "*")) return null; // snake_case, 2*x*y
    const closer = search(kind.closer, text, from);
    if (!closer) {
      neverClosed.add(marker);
      return null;
    }
    const content = inline(text.slice(from, closer.index), depth + 1);
    const [node] = kind.tags.reduce((children, tag) => [element(tag, {}, children)], content);
    return [node, closer.index + marker.length];
  }

  function read({ escaped, label, target, bracketed, bare, marker }, end) {
    if (marker) return marker[0] === "`" ? code(marker, end) : emphasis(marker, end);
    const url = target ?? bracketed ?? bare;
    const node = escaped ?? link(url, label && !label.includes("://") ? inline(label, depth + 1) : [url]);
    return node && [node, end];
  }

  const nodes = [];
  let taken = 0;
  for (let start, from = 0; (start = search(START, text, from)); ) {
    from = start.index + start[0].length;
    const found = read(start.groups, from);
    if (!found) continue;
    if (start.index > taken) nodes.push(text.slice(taken, start.index));
    nodes.push(found[0]);
    taken = from = found[1];
  }
  if (taken < text.length) nodes.push(text.slice(taken));
  return nodes;
}
