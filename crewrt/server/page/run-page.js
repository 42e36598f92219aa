// One run. Events go into the trace as they come, and the page catches up once a frame.

import { call, runPath } from "./api.js";
import { el, fill, notice } from "./dom.js";
import { Rest, followRun } from "./follow.js";
import { Graph } from "./graph.js";
import { Prices } from "./prices.js";
import { Requests } from "./requests.js";
import { RunHeader } from "./run-header.js";
import { Timeline } from "./timeline.js";
import { Trace } from "./trace.js";

const CLOCK_MS = 100;

export class RunPage {
  element = el("article.page");
  #trace = new Trace();
  #rest = new Rest();
  #recorded = el("span.soft", { hidden: true }, "Rebuilt from the store, without prompts or tool arguments");
  #view = null;
  #graph = null;
  #isDrawDue = false;

  /** `catalog` is what is served and what the caller may do. `signal` aborts when the page is left. */
  constructor(runId, { catalog, signal, onStatus }) {
    Object.assign(this, { path: runPath(runId), catalog, signal, onStatus });
    this.header = new RunHeader({ cancel: () => this.#act("", { method: "DELETE" }), retry: () => this.#answer({}) });
    this.requests = new Requests(catalog.may_approve, answers => this.#answer(answers));
    this.timeline = new Timeline(catalog.may_inspect && (path => this.#promptOf(path)));
    this.prices = new Prices(runId, signal, calls => this.#price(calls));
    const clock = setInterval(() => this.#view?.status === "running" && this.#drawSoon(), CLOCK_MS);
    signal.addEventListener("abort", () => clearInterval(clock));
    const handlers = { onView: view => this.#show(view), onEvent: event => this.#hear(event) };
    followRun(runId, { ...handlers, rest: this.#rest, signal }).catch(error => this.#giveUp(error));
  }

  #answer(answers) {
    return this.#act("/answers", { method: "POST", body: { answers } });
  }

  async #act(suffix, options) {
    try {
      await call(this.path + suffix, options);
    } finally {
      this.#rest.wake();
    }
  }

  async #promptOf(path) {
    const { calls } = await call(`${this.path}/calls?prompts=true&path=${encodeURIComponent(path)}`, { signal: this.signal });
    return calls.find(each => each.path === path)?.messages;
  }

  #show(view) {
    if (!this.#view) this.#build(view);
    if (view.status !== this.#view?.status) this.onStatus(view);
    this.#view = view;
    this.header.draw(view, this.catalog.served.some(each => each.name === view.name && each.is_stored));
    this.requests.draw(view);
    this.#drawSoon();
  }

  #build({ kind, name }) {
    if (kind === "flow" && this.catalog.may_inspect) this.#graph = new Graph(name, this.signal);
    const timeline = el("section.panel.history", el("header", el("h2", "Timeline"), this.#recorded), this.timeline.element);
    const work = el("div.work", timeline, this.#graph?.element);
    fill(this.element, this.header.element, this.requests.element, this.header.outcome, work);
  }

  #hear(event) {
    if (event.type === "reset") {
      this.#trace = new Trace();
      this.timeline.clear();
    }
    this.#trace.add(event);
    if (event.usage) this.prices.refresh();
    if (["human_feedback_received", "flow_input_received"].includes(event.type)) this.requests.remove(event.request?.id);
    this.#drawSoon();
  }

  #price(calls) {
    for (const { path, cost } of calls) {
      const step = this.#trace.steps.get(path);
      if (step && step.cost !== cost) this.#trace.changed.add(Object.assign(step, { cost }));
    }
    this.#drawSoon();
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      this.#draw();
    });
  }

  #draw() {
    const trace = this.#trace, view = this.#view;
    this.#graph?.draw(trace.methods);
    this.timeline.draw(trace);
    this.header.drawFigures(trace.now, view.status === "running" ? trace.usage : view.usage, this.prices.total);
    this.#recorded.hidden = !trace.isRecorded;
  }

  #giveUp(error) {
    const start = el("a.button", { href: "#/new" }, "Start a new run");
    const gone = "It may belong to someone else, or have left memory with no store to keep it.";
    const [title, text] = error.status === 404 ? ["There is no such run", gone] : ["This run can't be shown", error.message];
    fill(this.element, notice(title, text, start));
  }
}
