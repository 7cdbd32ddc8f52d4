// The conversation and its controls.

import { ApiError, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { checkSettings, readSettings, requestFor, restoreSettings } from "./settings.js";
import { keep, recall } from "./storage.js";

const SAVED_VERSION = 1;
const MIN_DRAW_GAP_MS = 40;
const REST_PER_DRAW = 4; // times as long as the draw took
const FOLLOW_PIXELS = 48;

const log = byId("messages");
const prompt = byId("prompt");
let turns = []; // those that are a part of the conversation
let latest = null; // the turn on show last, which may be under way or unanswered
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
    for await (const chunk of streamChat(requestFor(messages), signal)) {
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

function showTurn(question, reply) {
  const nodes = [element("div", { className: "message user" }, [question]), reply.node];
  log.append(...nodes);
  log.scrollTop = log.scrollHeight;
  latest = { question, reply, nodes };
  return latest;
}

// A reply that is under way is saved as far as it has come.
function save() {
  const begun = running && latest && !latest.reply.isEmpty;
  const kept = begun ? [...turns.filter((turn) => turn !== latest.replaces), latest] : turns;
  const saved = {
    version: SAVED_VERSION,
    turns: kept.map(({ question, reply }) => ({ question, reply: reply.saved })),
    draft: prompt.value || (running && latest && !begun && !latest.replaces ? latest.question : ""),
    settings: readSettings(),
  };
  byId("unsaved").hidden = keep("chat", JSON.stringify(saved)) || kept.length === 0;
}

function restore() {
  const saved = JSON.parse(recall("chat"));
  if (saved?.version !== SAVED_VERSION) return;
  restoreSettings(saved.settings);
  prompt.value = saved.draft;
  turns = saved.turns.map(({ question, reply }) => showTurn(question, Reply.restored(reply)));
}

// `replaces` is the last turn, if this one asks its question again. It stays unless a new reply comes.
async function send(question, replaces) {
  const conversation = turns;
  const earlier = turns.filter((turn) => turn !== replaces);
  const messages = earlier.flatMap((turn) => [{ role: "user", content: turn.question }, turn.reply.message]);
  const controller = new AbortController();
  log.querySelectorAll(".unanswered").forEach((node) => node.remove());
  for (const node of replaces?.nodes ?? []) node.hidden = true;
  const turn = Object.assign(showTurn(question, new Reply()), { replaces });
  setRunning(controller);

  const error = await receive(turn.reply, [...messages, { role: "user", content: question }], controller.signal);
  const stopped = controller.signal.aborted;
  setRunning(null);
  if (conversation !== turns) return;
  following(() => turn.reply.end({ stopped, error }));
  if (turn.reply.isEmpty && (error || stopped)) {
    // The turn is no part of the conversation, and its question is offered again.
    for (const node of turn.nodes) node.classList.add("unanswered");
    for (const node of replaces?.nodes ?? []) node.hidden = false;
    if (!replaces) prompt.value ||= question;
  } else {
    for (const node of replaces?.nodes ?? []) node.remove();
    turns = [...earlier, turn];
  }
  save();
}

function retry() {
  if (running || !checkSettings()) return;
  if (prompt.value === latest.question) prompt.value = "";
  prompt.focus();
  send(latest.question, turns.includes(latest) ? latest : latest.replaces);
}

export function startChat() {
  restore();
  // Leaving the page breaks the stream, so the chat is saved before that.
  addEventListener("beforeunload", save);
  document.addEventListener("visibilitychange", save);
  log.addEventListener("click", (event) => event.target.matches(".retry") && retry());
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = prompt.value;
    if (running || !content.trim() || !checkSettings()) return;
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
    turns = [];
    latest = null;
    log.replaceChildren();
    save();
    prompt.focus();
  });
}
