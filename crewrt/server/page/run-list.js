// The list of runs, which keeps itself current.

import { call } from "./api.js";
import { el, fill, setText } from "./dom.js";
import { Rest, mayPass } from "./follow.js";
import { ago, statusName } from "./format.js";

const PAGE = 50, MOST = 1000;

export const runLink = id => `#/runs/${encodeURIComponent(id)}`;

export class RunList {
  #rows = new Map();
  #rest = new Rest();
  #limit = PAGE;
  #selected = null;
  #list = el("ul");
  #empty = el("p.empty", { hidden: true }, el("b", "No runs yet"), "Runs from any client show up here.");
  #older = el("button.quiet", { hidden: true, onclick: () => this.#showOlder() }, "Show older runs");
  #problem = el("p.problem");

  constructor(nav) {
    fill(nav, this.#problem, this.#list, this.#empty, this.#older);
  }

  async keepCurrent(onReach) {
    for (;;) {
      try {
        this.#draw((await call(`v1/runs?limit=${this.#limit}`)).runs);
        setText(this.#problem, "");
        onReach(true);
      } catch (error) {
        if (mayPass(error)) onReach(false);
        else setText(this.#problem, error.message);
      }
      await this.#rest.take();
    }
  }

  refresh() {
    this.#rest.wake();
  }

  select(runId) {
    this.#selected = runId;
    for (const [id, { link }] of this.#rows) link.ariaCurrent = id === runId ? "page" : null;
  }

  #showOlder() {
    this.#limit = Math.min(MOST, this.#limit * 2);
    this.refresh();
  }

  /** Rows stay in place, so that the focus does. */
  #draw(runs) {
    const rows = new Map(runs.map(run => [run.run_id, this.#rows.get(run.run_id) ?? rowFor(run)]));
    for (const [id, { item }] of this.#rows) if (!rows.has(id)) item.remove();
    this.#rows = rows;
    runs.forEach((run, index) => {
      const { item, status, age } = rows.get(run.run_id), occupant = this.#list.children[index];
      if (occupant !== item) this.#list.insertBefore(item, occupant ?? null);
      status.dataset.status = run.status;
      setText(status, statusName(run.status));
      setText(age, ago(run.created_at));
    });
    this.select(this.#selected);
    this.#empty.hidden = runs.length > 0;
    this.#older.hidden = runs.length < this.#limit || this.#limit === MOST;
  }
}

function rowFor({ run_id: id, name, kind }) {
  const status = el("span.status"), age = el("small");
  const link = el("a", { href: runLink(id) }, el("b", name ?? kind), age, status, el("code", id.slice(-8)));
  return { item: el("li", link), link, status, age };
}
