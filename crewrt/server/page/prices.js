// What a run's model calls cost. Only the server has the price list.

import { call, runPath } from "./api.js";
import { mayPass } from "./follow.js";

const GAP_MS = 700;

export class Prices {
  /** Null if unknown, and undefined until the server has said. */
  total;
  #isStale = false;
  #isAsking = false;

  constructor(runId, signal, onPriced) {
    Object.assign(this, { path: `${runPath(runId)}/calls`, signal, onPriced });
  }

  /** However often it is called, one request is out at a time. */
  async refresh() {
    this.#isStale = true;
    if (this.#isAsking) return;
    this.#isAsking = true;
    while (this.#isStale && !this.signal.aborted) {
      this.#isStale = false;
      await this.#ask().catch(error => (this.#isStale ||= mayPass(error)));
      await new Promise(resolve => setTimeout(resolve, GAP_MS));
    }
    this.#isAsking = false;
  }

  async #ask() {
    const { calls, cost } = await call(this.path, { signal: this.signal });
    this.total = cost;
    this.onPriced(calls);
  }
}
