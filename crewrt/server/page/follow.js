// Keep up with the server: across pauses, dropped connections, restarts and answers given elsewhere.

import { ApiError, call, readEvents, runPath } from "./api.js";

const POLL_MS = 2000;

/** The rest between two rounds of a loop. A `wake` during a round cuts the next rest short. */
export class Rest {
  #woken = Promise.withResolvers();

  wake() {
    this.#woken.resolve();
  }

  async take() {
    await Promise.race([this.#woken.promise, new Promise(resolve => setTimeout(resolve, POLL_MS))]);
    this.#woken = Promise.withResolvers();
    await untilVisible();
  }
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise(resolve => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

export const mayPass = error => error instanceof ApiError && error.mayPass;

/** Ends when the run can change no more. Throws what trying again would not cure. */
export async function followRun(runId, { onView, onEvent, rest, signal }) {
  let lastId = "0";
  while (!signal.aborted) {
    const before = lastId;
    try {
      await untilVisible();
      const view = await call(runPath(runId), { signal });
      onView(view);
      if (view.status === "running" || view.last_event_id !== lastId) await readWhileVisible();
      else if (view.status === "completed" || view.status === "cancelled") return;
    } catch (error) {
      if (!mayPass(error) && error.name !== "AbortError") throw error;
    }
    if (lastId === before) await rest.take();
  }

  // A browser has six connections to a host for all its tabs, so a hidden one gives its stream up.
  async function readWhileVisible() {
    const reading = new AbortController();
    document.addEventListener("visibilitychange", () => reading.abort(), { signal: reading.signal });
    try {
      for await (const frames of readEvents(runId, lastId, AbortSignal.any([signal, reading.signal]))) {
        for (const { id, event } of frames) {
          lastId = id ?? "0";
          onEvent(event);
        }
      }
    } finally {
      reading.abort();
    }
  }
}
