// Requests to the server. Paths are relative, so the page works under any prefix.

import { parseJson } from "./format.js";
import { replaceToken, token } from "./sign-in.js";

export class ApiError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export const runPath = id => `v1/runs/${encodeURIComponent(id)}`;

export async function call(path, options) {
  const response = await request(path, options);
  return parseJson(await response.text().catch(lost(options?.signal)));
}

async function request(path, { method = "GET", body, headers = {}, signal } = {}) {
  for (;;) {
    const sent = token();
    const all = { ...headers, ...(sent && { Authorization: `Bearer ${sent}` }) };
    if (body) all["Content-Type"] = "application/json";
    const response = await fetch(path, { method, headers: all, body: JSON.stringify(body), signal }).catch(lost(signal));
    if (response.ok) return response;
    const answer = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new ApiError(answer?.error?.message ?? `The server answered ${response.status}.`, response.status);
    }
    await replaceToken(sent);
  }
}

const lost = signal => error => {
  throw signal?.aborted ? error : new ApiError("The server is not answering.", 0);
};

/** Yields lists of `{ id, event }`. EventSource can't send a token, so this reads the stream itself. */
export async function* readEvents(runId, lastId, signal) {
  const response = await request(`${runPath(runId)}/events`, { headers: { "Last-Event-ID": lastId }, signal });
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost(signal));
    if (done) return;
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    yield frames.flatMap(parseFrame);
  }
}

function parseFrame(frame) {
  const data = /^data: (.*)$/m.exec(frame);
  return data ? { id: /^id: (.*)$/m.exec(frame)?.[1], event: parseJson(data[1]) } : []; // or a heartbeat
}
