// The system prompt, the thinking switch and the sampling settings. A field that is empty leaves the server's default.

import { byId } from "./dom.js";

const form = byId("settings");
const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "presence_penalty", "max_tokens"];

export const readSettings = () => Object.fromEntries(new FormData(form));

export function restoreSettings(saved) {
  for (const field of form.elements) {
    if (field.name in saved) field.value = saved[field.name];
  }
}

// Shows what is wrong with them, if anything is.
export function checkSettings() {
  if (!form.checkValidity()) showSettings(true);
  return form.reportValidity();
}

export function requestFor(messages) {
  const settings = readSettings();
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const body = { messages: [...system, ...messages] };
  for (const name of SAMPLING.filter((each) => settings[each] !== "")) body[name] = Number(settings[name]);
  if (settings.thinking) body.enable_thinking = settings.thinking === "on";
  return body;
}

function showSettings(shown) {
  form.hidden = !shown;
  byId("show-settings").ariaExpanded = String(shown);
}

byId("show-settings").addEventListener("click", () => showSettings(form.hidden));
form.addEventListener("submit", (event) => event.preventDefault());
