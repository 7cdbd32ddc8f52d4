// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";

// One origin may front several servers under different prefixes.
const STORED_AS = `tandem-key:${location.pathname}`;

let key = "";
try {
  key = sessionStorage.getItem(STORED_AS) ?? "";
} catch {
  // Storage is blocked, so the key lasts until the page is left.
}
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
  try {
    sessionStorage.setItem(STORED_AS, key);
  } catch {
    // As above.
  }
});
