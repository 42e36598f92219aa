// The tree of steps. A row is made once, and touched again only when its step changes.

import { el, fill, icon, setText } from "./dom.js";
import { asText, dollars, duration, oneLine, statusName, tokens } from "./format.js";
import { detailsOf, nameOf, summaryOf } from "./step-details.js";

/** Text is cut into blocks of about this length, so that a new chunk lays out only the last. */
const BLOCK_LENGTH = 2000;

export class Timeline {
  #rows = new Map();
  #running = new Set();
  #list = el("ol.steps");
  #span = 0;
  #loadPrompt;

  constructor(loadPrompt) {
    this.#loadPrompt = loadPrompt;
    const columns = ["Step", "Tokens", "Cost", "Time"].map(name => el(`span.${name.toLowerCase()}`, name));
    this.element = el("div.timeline", el("div.columns", { "aria-hidden": "true" }, columns), this.#list);
  }

  clear() {
    this.#rows.clear();
    this.#running.clear();
    this.#list.replaceChildren();
  }

  draw(trace) {
    for (const step of trace.changed) {
      if (isPlumbing(step) && !this.#rows.has(step)) continue;
      const row = this.#rowOf(step);
      row.draw();
      if (step.status === "running") this.#running.add(row);
      else this.#running.delete(row);
    }
    trace.changed.clear();
    const { now } = trace;
    for (const row of this.#running) row.drawTime(now);
    this.#scaleTo(now);
  }

  #rowOf(step) {
    if (!this.#rows.has(step)) {
      const row = new Row(step, this.#loadPrompt);
      this.#rows.set(step, row);
      if (step.parent) this.#rowOf(step.parent).adopt(row);
      else this.#list.append(row.element);
      row.draw();
    }
    return this.#rows.get(step);
  }

  /** A new scale restyles every bar, so while the run goes on it grows in leaps. */
  #scaleTo(now) {
    const span = !this.#running.size ? now : now > this.#span ? now * 1.3 + 1 : this.#span;
    if (span !== this.#span) this.#list.style.setProperty("--span", (this.#span = span) || 1);
  }
}

/** The runtime's own steps get a row only if something happens inside them. */
const isPlumbing = step => step.kind === "step" && step.status !== "failed" && !step.notes.length && !step.chunks.length;

class Row {
  #revision = -1;
  #parts = Object.fromEntries(
    ["mark", "name", "summary", "state", "tokens", "cost", "time", "bar"].map(name => [name, el(`span.${name}`)]),
  );
  #thoughts = new StreamedText("thoughts");
  #text = new StreamedText("said");
  #remarks = el("div.remarks");
  #details = el("dl.details", { hidden: true });
  #children = null;

  constructor(step, loadPrompt) {
    Object.assign(this, { step, loadPrompt });
    const { mark, name, summary, state, tokens, cost, time, bar } = this.#parts;
    const cells = [el("span.label", mark, name, summary, state), tokens, cost, time, el("span.track", bar)];
    this.line = el("button.line", { "aria-expanded": "false", onclick: () => this.#toggleDetails() }, cells);
    const body = el("div.body", this.#thoughts.element, this.#text.element, this.#remarks, this.#details);
    this.own = el("div.own", this.line, body);
    this.element = el("li.step", this.own);
    this.element.style.setProperty("--depth", step.depth);
  }

  adopt(row) {
    if (!this.#children) {
      const onclick = () => fold.setAttribute("aria-expanded", !(this.#children.hidden = !this.#children.hidden));
      const fold = el("button.fold", { "aria-label": "Steps inside", "aria-expanded": "true", onclick }, icon("fold"));
      this.own.prepend(fold);
      this.element.append((this.#children = el("ol")));
    }
    this.#children.append(row.element);
  }

  draw() {
    const { step } = this;
    this.#thoughts.draw(step.thoughts);
    this.#text.draw(step.chunks);
    setText(this.#parts.cost, step.cost === undefined ? "" : dollars(step.cost));
    if (step.revision === this.#revision) return;
    this.#revision = step.revision;
    this.#drawLine();
    fill(this.#remarks, remarksOn(step));
    if (!this.#details.hidden) fill(this.#details, detailsOf(step, this.loadPrompt));
  }

  #drawLine() {
    const { step } = this, parts = this.#parts;
    Object.assign(this.own.dataset, { kind: step.kind, status: step.status });
    fill(parts.mark, icon(step.kind));
    setText(parts.name, nameOf(step));
    setText(parts.summary, summaryOf(step));
    setText(parts.state, statusName(step.status));
    setText(parts.tokens, step.facts.usage ? tokens(step.facts.usage) : "");
    this.drawTime(step.ended ?? step.began);
  }

  drawTime(until) {
    const { step } = this, length = until - step.began;
    setText(this.#parts.time, step.kind === "question" && length < 0.1 ? "" : duration(length));
    this.#parts.bar.style.setProperty("--began", step.began);
    this.#parts.bar.style.setProperty("--length", length);
  }

  #toggleDetails() {
    const isOpen = !(this.#details.hidden = !this.#details.hidden);
    this.line.setAttribute("aria-expanded", isOpen);
    fill(this.#details, isOpen ? detailsOf(this.step, this.loadPrompt) : []);
  }
}

function remarksOn({ kind, facts, notes, innerError }) {
  const remarks = notes.map(note => el("p.note", note));
  // An error that passes up through several steps is told once, where it arose.
  if (facts.error && facts.error !== innerError) remarks.push(el("p.error", asText(facts.error)));
  else if (kind === "tool" && facts.output) remarks.push(el("p.returned", oneLine(facts.output)));
  return remarks;
}

class StreamedText {
  #chunks = null;
  #drawn = 0;
  #block = null;

  constructor(style) {
    this.blocks = el("div");
    this.element = el(`div.streamed.${style}`, { hidden: true }, this.blocks);
  }

  /** Another array than the last means that the text was withdrawn. */
  draw(chunks) {
    if (chunks !== this.#chunks) {
      [this.#chunks, this.#drawn, this.#block] = [chunks, 0, null];
      this.blocks.replaceChildren();
    }
    this.element.hidden = !chunks.length;
    if (this.#drawn < chunks.length) this.#append(chunks.slice(this.#drawn).join(""));
    this.#drawn = chunks.length;
  }

  #append(text) {
    for (const line of text.split(/(?<=\n)/)) {
      this.#block ??= this.blocks.appendChild(el("div", "")).firstChild;
      this.#block.appendData(line);
      if (this.#block.length > BLOCK_LENGTH && line.endsWith("\n")) this.#block = null;
    }
  }
}
