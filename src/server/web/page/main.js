// Starts the chat, and polls the server for the live view.

import { ApiError, readLive } from "./api.js";
import { startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showLive } from "./live-view.js";

const LIVE_VERSION = 1;
const POLL_MS = 500;

function showStatus(text, state) {
  setText("status", text);
  byId("status").className = state;
  byId("live").classList.toggle("stale", state === "trouble");
}

async function refresh() {
  let reading;
  try {
    reading = await readLive();
  } catch (error) {
    return showStatus(error instanceof ApiError ? error.message : "The server does not answer", "trouble");
  }
  if (reading.version !== LIVE_VERSION) return showStatus("The server has changed; reload the page", "trouble");
  const { running, waiting } = reading;
  if (running + waiting === 0) showStatus("Idle", "ready");
  else showStatus(waiting > 0 ? `${running} running, ${waiting} waiting` : `${running} running`, "busy");
  setText("model", reading.model);
  showLive(reading);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

startChat();
poll();
