// What outlasts a reload. It stays in this tab of the browser, and ends with it.

// One origin may front several servers under different prefixes.
const nameOf = (what) => `tandem-${what}:${location.pathname}`;

// Storage may be blocked or full. What is kept then lasts until the page is left.
export function recall(what) {
  try {
    return sessionStorage.getItem(nameOf(what));
  } catch {
    return null;
  }
}

export function keep(what, text) {
  try {
    // First, so that a text that no longer fits does not leave an older one in its place.
    sessionStorage.removeItem(nameOf(what));
    sessionStorage.setItem(nameOf(what), text);
    return true;
  } catch {
    return false;
  }
}
