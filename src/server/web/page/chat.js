// The conversation and its controls.

import { ApiError, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";

const MIN_DRAW_GAP_MS = 40;
const REST_PER_DRAW = 4; // times as long as the draw took
const FOLLOW_PIXELS = 48;

const log = byId("messages");
const prompt = byId("prompt");
let history = [];
let running = null; // the AbortController of the reply under way

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) prompt.focus();
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
}

// Returns what went wrong, if anything.
async function receive(reply, messages, signal) {
  let timer = null;
  let gap = MIN_DRAW_GAP_MS;
  const draw = () => {
    const start = performance.now();
    following(() => reply.draw());
    gap = Math.max(MIN_DRAW_GAP_MS, REST_PER_DRAW * (performance.now() - start));
    timer = null;
  };
  try {
    for await (const chunk of streamChat(messages, signal)) {
      reply.take(chunk);
      timer ??= setTimeout(draw, gap);
    }
    return null;
  } catch (error) {
    if (signal.aborted) return null;
    return error instanceof ApiError ? error.message : `The request failed: ${error.message}`;
  } finally {
    clearTimeout(timer);
    draw();
  }
}

async function send(content) {
  const conversation = history;
  const question = { role: "user", content };
  const bubble = element("div", { className: "message user" }, [content]);
  const reply = new Reply();
  const controller = new AbortController();
  log.querySelectorAll(".unanswered").forEach((node) => node.remove());
  log.append(bubble, reply.node);
  log.scrollTop = log.scrollHeight;
  setRunning(controller);

  const error = await receive(reply, [...conversation, question], controller.signal);
  const stopped = controller.signal.aborted;
  setRunning(null);
  if (conversation !== history) return;
  following(() => reply.end({ stopped, error }));
  if (reply.isEmpty && (error || stopped)) {
    // The turn is no part of the conversation, and its question is offered again.
    for (const node of [bubble, reply.node]) node.classList.add("unanswered");
    prompt.value ||= content;
  } else {
    history.push(question, reply.message);
  }
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = prompt.value;
    if (running || !content.trim()) return;
    prompt.value = "";
    send(content);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
    prompt.focus();
  });
}
