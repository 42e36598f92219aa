// The top of a run's page: what it is, how it stands, what it has used and how it ended.

import { attempt, el, fill, problemLine, setText } from "./dom.js";
import { count, dollars, duration, moment, outputText, statusName, tokens } from "./format.js";

export class RunHeader {
  #name = el("h1");
  #status = el("span.status.pill", { role: "status" });
  #about = el("p.about");
  #figures = { time: el("dd"), calls: el("dd"), tokens: el("span"), split: el("small"), cost: el("dd") };
  #shown = null;
  outcome = el("div.outcome");

  constructor({ cancel, retry }) {
    const problem = problemLine(), figures = this.#figures;
    this.cancel = el("button", { onclick: attempt(problem, cancel) }, "Cancel run");
    this.retry = el("button.primary", { onclick: attempt(problem, retry) }, "Retry");
    const cells = { "Working time": figures.time, "Model calls": figures.calls,
      Tokens: el("dd", figures.tokens, figures.split), Cost: figures.cost };
    this.element = el(
      "header.run-header",
      el("div.title", this.#name, this.#status, el("div.actions", this.retry, this.cancel)),
      this.#about,
      problem,
      el("dl.figures", Object.entries(cells).map(([name, cell]) => el("div", el("dt", name), cell))),
    );
  }

  draw(view, isStored) {
    const shown = JSON.stringify([view.status, view.last_event_id]);
    if (shown === this.#shown) return;
    this.#shown = shown;
    setText(this.#name, view.name);
    setText(this.#status, statusName(view.status));
    this.#status.dataset.status = view.status;
    const about = [el("span.kind", view.kind), el("span", moment(view.created_at)), el("code", view.run_id)];
    fill(this.#about, about, view.session && el("span", `Session ${view.session}`));
    this.cancel.hidden = !["running", "paused", "interrupted"].includes(view.status);
    this.retry.hidden = !(isStored && ["failed", "interrupted"].includes(view.status));
    fill(this.outcome, outcomeOf(view));
  }

  /** `cost` is undefined until the server has priced the run. */
  drawFigures(seconds, usage, cost) {
    const figures = this.#figures, hasCalls = usage.total_tokens > 0;
    setText(figures.time, duration(seconds));
    setText(figures.calls, count(usage.successful_requests));
    setText(figures.tokens, tokens(usage));
    setText(figures.split, hasCalls ? `${count(usage.prompt_tokens)} in · ${count(usage.completion_tokens)} out` : "");
    setText(figures.cost, cost === undefined || !hasCalls ? "–" : dollars(cost));
  }
}

function outcomeOf({ status, output, error }) {
  const panel = (title, body) =>
    el("section.panel", { "data-status": status, "aria-label": title }, el("header", el("h2", title)), body);
  if (status === "failed") return panel("Error", el("pre", error));
  if (status !== "completed") return null;
  const text = output == null ? "" : outputText(output);
  const isProse = text === output || text === output?.raw;
  return panel("Result", text ? el(isProse ? "pre.prose" : "pre", text) : el("pre.prose.soft", "It returned nothing."));
}
