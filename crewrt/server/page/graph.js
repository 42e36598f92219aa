// A flow's graph, as the server drew it, coloured by each method's status.

import { call } from "./api.js";
import { el, fill, setText } from "./dom.js";
import { statusName } from "./format.js";

// The page's only parsing of markup. The server escapes the names in it, and it holds nothing from a run.
const rules = { createHTML: markup => markup };
const policy = window.trustedTypes?.createPolicy("flow-graph", rules) ?? rules;

export class Graph {
  #canvas = el("div.canvas", { tabindex: 0, role: "group", "aria-label": "Flow graph", onclick: followJump });
  #nodes = [];
  #methods = new Map();

  constructor(name, signal) {
    const legend = ["completed", "running", "paused", "failed"].map(status =>
      el("span.status", { "data-status": status }, statusName(status)));
    this.element = el("section.panel.graph", el("header", el("h2", "Graph"), el("div.legend", legend)), this.#canvas);
    call(`inspector/graph?name=${encodeURIComponent(name)}`, { signal }).then(
      ({ svg }) => this.#show(svg),
      error => fill(this.#canvas, el("p.problem", error.message)),
    );
  }

  #show(markup) {
    const svg = new DOMParser().parseFromString(policy.createHTML(markup), "text/html").querySelector("svg");
    svg.style.minWidth = `${svg.getAttribute("width") * 0.75}px`; // past that it scrolls, and stays legible
    fill(this.#canvas, svg);
    this.#nodes = [...svg.querySelectorAll("[data-method]")];
    this.draw(this.#methods);
  }

  draw(methods) {
    this.#methods = methods;
    for (const node of this.#nodes) {
      const status = methods.get(node.dataset.method) ?? "idle";
      if (node.dataset.status === status) continue;
      node.dataset.status = status;
      setText(node.querySelector("title"), `${node.dataset.method}: ${status === "idle" ? "Not run" : statusName(status)}`);
    }
  }
}

/** A long arrow is drawn as a link at each end, but the address's fragment belongs to the page's routes. */
function followJump(event) {
  const link = event.target.closest("a");
  if (!link) return;
  event.preventDefault();
  event.currentTarget.querySelector(link.getAttribute("href")).scrollIntoView({ block: "center", inline: "center" });
}
