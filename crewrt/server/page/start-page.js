// The form that starts a run.

import { call } from "./api.js";
import { attempt, el, field, fill, icon, problemLine, submitOnCtrlEnter } from "./dom.js";
import { parseObject } from "./format.js";

export function startPage({ served }, onStarted) {
  const forms = new Map(served.map(target => [target, formFor(target, onStarted)])); // each keeps what was typed
  const place = el("div", forms.get(served[0]));
  const choices = served.map((target, index) => {
    const onchange = () => fill(place, forms.get(target));
    const radio = el("input", { type: "radio", name: "target", checked: !index, onchange });
    return el("label.target", radio, el("span.mark", icon(target.kind)), el("b", target.name), el("small", target.kind));
  });
  return el(
    "article.page.new-run",
    el("header", el("h1", "Start a run"), el("p.soft", "Choose what to run, then watch each step as it happens.")),
    el("div.targets", { role: "radiogroup", "aria-label": "What to run" }, choices),
    place,
  );
}

function formFor(target, onStarted) {
  const isAgent = target.kind === "agent", problem = problemLine();
  const message = el("textarea", { rows: 4, required: true });
  const named = target.inputs.map(name => [name, el("textarea", { rows: 1 })]);
  const json = el("textarea.code", { rows: 3, spellcheck: "false", placeholder: '{"name": "value"}' });
  const session = el("input", { pattern: "\\w[\\w.:\\-]{0,127}", title: "Letters, digits and _ . : -" });

  async function start() {
    const typed = named.filter(([, control]) => control.value).map(([name, control]) => [name, control.value]);
    const inputs = { ...Object.fromEntries(typed), ...parseObject(json.value.trim() || "{}", "The inputs") };
    const body = { name: target.name, session: session.value || undefined, message: message.value || undefined };
    if (!isAgent || Object.keys(inputs).length) body.inputs = inputs; // without any, an agent's braces are plain text
    onStarted((await call("v1/runs", { method: "POST", body })).run_id);
  }

  return el(
    "form.panel.stack", { onsubmit: attempt(problem, start), onkeydown: submitOnCtrlEnter },
    isAgent && field("Message", message),
    named.map(([name, control]) => field(name, control, target.kind === "flow" ? "state" : "input")),
    target.takes_session && field("Session", session, "optional; runs with the same one share a history"),
    el("details", { open: !isAgent && !named.length }, el("summary", "More inputs"), field("Inputs as JSON", json)),
    problem,
    el("div.actions", el("button.primary", "Start run"), el("small", el("kbd", "Ctrl"), " ", el("kbd", "Enter"))),
  );
}
