// Calls to the server. Paths are relative, so that a proxy may put the page under a prefix.

import { askForKey, keyHeaders } from "./key.js";

const LIVE_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, options) {
  const headers = keyHeaders();
  // The last header tells the server that this is its own page, whatever a proxy does to Host.
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...headers, "X-Tandem-Page": "1" } });
  if (response.ok) return response;
  if (response.status === 401) {
    if (headers.Authorization !== keyHeaders().Authorization) return request(path, options);
    askForKey({ insist: options.method === "POST" });
    throw new ApiError(401, "The API key is needed");
  }
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error?.message ?? body?.message ?? `HTTP ${response.status}`);
}

export const readLive = async () => (await request("live", { signal: AbortSignal.timeout(LIVE_TIMEOUT_MS) })).json();

// Yields the chunks of a chat completion.
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError(0, "The connection closed before the reply ended");
}
