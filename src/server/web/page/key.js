// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";

let key = recall("key") ?? "";
let dismissed = false;

// A header holds bytes, and the server compares them with its key's UTF-8.
export const keyHeaders = () =>
  key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};

// Once the dialog has been dismissed, only something that the user did opens it again.
export function askForKey({ insist }) {
  byId("enter-key").hidden = false;
  if (byId("key-dialog").open || (dismissed && !insist)) return;
  byId("key-error").hidden = !key;
  byId("key-dialog").showModal();
}

byId("enter-key").addEventListener("click", () => askForKey({ insist: true }));
byId("key-dialog").addEventListener("cancel", () => (dismissed = true));
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  dismissed = false;
  byId("key").value = "";
  byId("enter-key").hidden = true;
  byId("key-dialog").close();
  keep("key", key);
});
