import { element } from "./dom.js";

const SHOWN_MS = 1500;

// navigator.clipboard is missing on a page that came over plain HTTP from another machine, and this is not.
function copy(text) {
  const active = document.activeElement;
  const field = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  active?.focus({ preventScroll: true });
  return copied;
}

// Its label is drawn by the style sheet, so that selecting the text around it does not take the label along.
export function copyButton(text) {
  const button = element("button", { type: "button", className: "copy", ariaLabel: "Copy" });
  button.addEventListener("click", () => {
    button.ariaLabel = copy(text) ? "Copied" : "Not copied";
    setTimeout(() => (button.ariaLabel = "Copy"), SHOWN_MS);
  });
  return button;
}
