// Markdown's blocks, as DOM nodes. HTML in the text stays text.

import { element } from "./dom.js";
import { inline } from "./markdown-inline.js";

// Beyond these, text is shown as it is: a model that is stuck in a loop must not hang the page.
const MAX_DEPTH = 8;
const MAX_BLOCK_CHARACTERS = 30_000;
const MAX_BLOCK_LINES = 1000;
const MAX_LINES = 5000;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

const isBlank = (line) => line.trim() === "";
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, width) => line.slice(Math.min(indentOf(line), width));
const plain = (lines) => element("p", {}, [lines.join("\n")]);

function firstFrom(lines, from, test) {
  while (from < lines.length && !test(lines[from], from)) ++from;
  return from;
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

const startsTable = (lines, at) =>
  lines[at].includes("|") &&
  lines[at + 1]?.includes("|") &&
  cellsOf(lines[at + 1]).every((cell) => /^:?-+:?$/.test(cell));

// Each reader gives the end of the block that starts at lines[at], and how to build it from its lines; or nothing.

function fence(lines, at) {
  const [, indent, marker] = FENCE.exec(lines[at]) ?? [];
  if (!marker) return null;
  const closes = (line) => line.trim().startsWith(marker) && line.trim().replaceAll(marker[0], "") === "";
  const close = firstFrom(lines, at + 1, closes);
  const build = (own) => {
    const code = own.slice(1, close - at).map((line) => unindent(line, indent.length));
    return element("pre", {}, [element("code", {}, [code.join("\n")])]);
  };
  return { end: close + 1, build, anyLength: true };
}

function heading(lines, at) {
  const [prefix, hashes] = HEADING.exec(lines[at]) ?? [];
  if (!prefix) return null;
  const tag = hashes.length < 3 ? "h3" : "h4";
  return { end: at + 1, build: ([line]) => element(tag, {}, inline(line.slice(prefix.length))) };
}

const rule = (lines, at) => isRule(lines[at]) && { end: at + 1, build: () => element("hr") };

function quote(lines, at) {
  if (!QUOTE.test(lines[at])) return null;
  const build = (own, depth) => element("blockquote", {}, nested(own.map((line) => line.replace(QUOTE, "")), depth));
  return { end: firstFrom(lines, at, (line) => !QUOTE.test(line)), build };
}

function list(lines, at) {
  const [prefix, indent, number] = ITEM.exec(lines[at]) ?? [];
  if (!prefix) return null;
  const isInside = (line) => isBlank(line) || indentOf(line) >= indent.length + 2;
  const isItem = (line) => ITEM.test(line) && !ITEM.exec(line)[2] === !number && !isRule(line);
  const build = (own, depth) => {
    const items = [];
    let width = 0;
    for (const line of own) {
      if (isInside(line)) {
        items.at(-1).push(unindent(line, width));
      } else {
        width = ITEM.exec(line)[0].length;
        items.push([line.slice(width)]);
      }
    }
    const children = items.map((item) => element("li", {}, nested(item, depth)));
    return number ? element("ol", { start: Number(number) }, children) : element("ul", {}, children);
  };
  return { end: firstFrom(lines, at + 1, (line) => !isInside(line) && !isItem(line)), build };
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const build = ([head, ruler, ...body]) => {
    const sides = cellsOf(ruler).map((cell) => (!cell.endsWith(":") ? "left" : cell[0] === ":" ? "center" : "right"));
    const row = (line, tag) => {
      const cells = cellsOf(line).map((cell) => element(tag, {}, inline(cell)));
      cells.forEach((cell, column) => (cell.style.textAlign = sides[column] ?? "left"));
      return element("tr", {}, cells);
    };
    return element("table", {}, [row(head, "th"), ...body.map((line) => row(line, "td"))]);
  };
  return { end: firstFrom(lines, at + 2, (line) => !line.includes("|")), build };
}

function paragraph(lines, at) {
  const opensBlock = (line) => [FENCE, HEADING, QUOTE, ITEM].some((start) => start.test(line));
  const interrupts = (line, index) => isBlank(line) || isRule(line) || opensBlock(line) || startsTable(lines, index);
  return { end: firstFrom(lines, at + 1, interrupts), build: (own) => element("p", {}, inline(own.join("\n").trim())) };
}

const READERS = [fence, heading, rule, quote, list, table, paragraph];

function blocksOf(lines, depth) {
  const blocks = [];
  for (let at = 0; (at = firstFrom(lines, at, (line) => !isBlank(line))) < lines.length; ) {
    let block = at >= MAX_LINES && { end: lines.length, build: plain };
    for (const reader of READERS) block ||= reader(lines, at);
    const own = lines.slice(at, block.end);
    const source = own.join("\n");
    const fits = source.length <= MAX_BLOCK_CHARACTERS && own.length <= MAX_BLOCK_LINES;
    const build = fits || block.anyLength ? block.build : plain;
    blocks.push({ source, build: () => build(own, depth) });
    at = block.end;
  }
  return blocks;
}

const nested = (lines, depth) =>
  depth < MAX_DEPTH ? blocksOf(lines, depth + 1).map((block) => block.build()) : [plain(lines)];

// Shows a text that grows. Only the blocks that changed are built again.
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #sources = [];

  show(text) {
    const lines = text.split(/\r?\n/);
    const blocks = blocksOf(lines, 0);
    const kept = firstFrom(blocks, 0, (block, index) => block.source !== this.#sources[index]);
    for (let stale = this.#sources.length - kept; stale > 0; --stale) this.node.lastChild.remove();
    for (const block of blocks.slice(kept)) this.node.append(block.build());
    this.#sources = blocks.map((block) => block.source);
  }
}
