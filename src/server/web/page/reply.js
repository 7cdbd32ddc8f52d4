// One reply of the model's, as it streams in.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { count, figure } from "./format.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = { length: "Cut off at the limit of tokens", abort: "Aborted by the server" };

export class Reply {
  #markdown = new MarkdownView();
  #thoughts = element("div", { className: "reasoning" });
  #details = element("details", { hidden: true, open: true }, [element("summary", {}, ["Reasoning"]), this.#thoughts]);
  #content = "";
  #reasoning = "";
  #finish = null;
  #usage = null;
  #sentAt = performance.now();
  #firstAt = null;
  #ending = { note: "Stopped" };

  node = element("div", { className: "message assistant", ariaBusy: "true" }, [this.#details, this.#markdown.node]);

  // From what `saved` gave.
  static restored({ content, reasoning, ending }) {
    const reply = new Reply();
    reply.#content = content;
    reply.#reasoning = reasoning;
    reply.#ending = ending;
    reply.draw();
    reply.#showEnding();
    return reply;
  }

  get saved() {
    return { content: this.#content, reasoning: this.#reasoning, ending: this.#ending };
  }

  get isEmpty() {
    return !this.#content && !this.#reasoning;
  }

  // With its reasoning, so that the next turn finds this one in the prefix cache.
  get message() {
    return { role: "assistant", content: this.#content, reasoning_content: this.#reasoning || undefined };
  }

  take(chunk) {
    const choice = chunk.choices[0];
    this.#firstAt ??= performance.now();
    this.#content += choice?.delta.content ?? "";
    this.#reasoning += choice?.delta.reasoning_content ?? "";
    this.#finish = choice?.finish_reason ?? this.#finish;
    this.#usage = chunk.usage ?? this.#usage;
  }

  draw() {
    const unseen = this.#reasoning.slice(this.#thoughts.textContent.length);
    if (unseen) this.#thoughts.append(unseen);
    this.#details.hidden = !this.#reasoning;
    if (this.#content && !this.#markdown.node.hasChildNodes()) this.#details.open = false;
    this.#markdown.show(this.#content);
  }

  end({ stopped, error }) {
    if (error) this.#ending = { error };
    else if (!stopped) this.#ending = { note: this.#summary() };
    this.#showEnding();
  }

  #showEnding() {
    const { error, note } = this.#ending;
    this.node.ariaBusy = "false";
    for (const code of this.#markdown.node.querySelectorAll("pre")) code.before(copyButton(code.textContent));
    const retry = element("button", { type: "button", className: "retry" }, ["Retry"]);
    this.node.append(
      error ? element("p", { className: "error", role: "alert" }, [error]) : element("p", { className: "note" }, [note]),
      element("div", { className: "row actions" }, this.#content ? [copyButton(this.#content), retry] : [retry]),
    );
  }

  #summary() {
    const tokens = this.#usage?.completion_tokens ?? 0;
    const parts = [
      ENDINGS[this.#finish],
      `${count(tokens)} token${tokens === 1 ? "" : "s"}`,
      tokens > 1 && `${figure((1000 * (tokens - 1)) / (performance.now() - this.#firstAt))} tokens/s`,
      `the first after ${figure((this.#firstAt - this.#sentAt) / 1000)} s`,
    ];
    return parts.filter(Boolean).join(" · ");
  }
}
