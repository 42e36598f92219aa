// The forms that answer a paused run. Each is made once, so that nothing typed in it is lost.

import { attempt, el, field, icon, problemLine, submitOnCtrlEnter } from "./dom.js";
import { asText, parseObject } from "./format.js";
import { REQUEST_NAMES } from "./step-details.js";

const FORMS = { approval, feedback, question, unknown_outcome: unknownOutcome };

export class Requests {
  element = el("div.requests");
  #cards = new Map();

  /** `send` takes answers by request id. */
  constructor(mayApprove, send) {
    Object.assign(this, { mayApprove, send });
  }

  /** One answer resumes the run, which then lists no requests. The others are still open, so their forms stay. */
  draw({ status, requests }) {
    const isRunning = status === "running";
    for (const id of isRunning ? [] : this.#cards.keys()) if (!requests.some(each => each.id === id)) this.remove(id);
    for (const request of requests) {
      if (!this.#cards.has(request.id)) this.#cards.set(request.id, this.element.appendChild(this.#card(request)));
    }
    for (const button of this.element.querySelectorAll("button")) button.disabled = isRunning;
  }

  remove(id) {
    const card = this.#cards.get(id);
    if (card?.contains(document.activeElement)) card.closest("main").focus({ preventScroll: true });
    card?.remove();
    this.#cards.delete(id);
  }

  #card(request) {
    const problem = problemLine(), title = REQUEST_NAMES[request.kind];
    const answerWith = read => attempt(problem, async () => {
      await this.send({ [request.id]: read() });
      this.remove(request.id);
    });
    const mayAnswer = this.mayApprove || request.kind === "question";
    return el(
      "section.request", { "aria-label": title },
      el("p.eyebrow", icon("question"), title, request.agent_role && el("span", `for ${request.agent_role}`)),
      el("h2", request.message),
      request.arguments ? callOf(request) : null,
      request.output ? el("pre.draft", request.output) : null,
      mayAnswer ? FORMS[request.kind](request, answerWith) : el("p.soft", "This waits for someone who may approve."),
      problem,
    );
  }
}

function callOf({ tool_name: name, arguments: values }) {
  const rows = Object.entries(values).flatMap(([key, value]) => [el("dt", key), el("dd", asText(value))]);
  return el("div.call", el("b", icon("tool"), name), el("dl", rows));
}

const button = (style, label, onclick) => el(`button${style}`, { type: "button", onclick }, label);

function approval(request, answerWith) {
  const asked = asText(request.arguments ?? {});
  const editor = el("textarea.code", { rows: Math.min(12, asked.split("\n").length), spellcheck: "false" }, asked);
  const editing = field("Arguments to run with", editor, "JSON");
  editing.hidden = true;
  const isEdited = () => !editing.hidden && editor.value !== asked;
  const approve = () => !isEdited() || { approve: true, arguments: parseObject(editor.value, "The arguments") };
  const edit = button("", "Edit arguments", () => {
    editing.hidden = !editing.hidden;
    edit.textContent = editing.hidden ? "Edit arguments" : "Discard edits";
    editor.value = asked;
    editor.focus();
  });
  const reason = el("input", { "aria-label": "Reason to deny", placeholder: "Reason to deny (optional)" });
  // Denying is a form of its own, so that Enter in the reason can never approve.
  const onsubmit = answerWith(() => ({ deny: reason.value }));
  const deny = el("form.inline", { onsubmit }, reason, el("button.danger", "Deny"));
  return [editing, el("div.actions", button(".primary", "Approve", answerWith(approve)), edit, deny)];
}

function feedback(request, answerWith) {
  const labels = Array.isArray(request.metadata.emit) ? request.metadata.emit : [];
  const choices = labels.map(label => button(".choice", String(label), answerWith(() => label)));
  const quick = el("div.actions", labels.length ? choices : button(".primary", "Accept", answerWith(() => true)));
  return [quick, textForm("Or say it in your own words", answerWith, el("button", "Send feedback"))];
}

function question(request, answerWith) {
  return textForm("Your answer", answerWith, el("button.primary", "Send answer"));
}

function unknownOutcome(request, answerWith) {
  const rerun = button("", "Run it again", answerWith(() => ({ rerun: true })));
  const asResult = read => answerWith(() => ({ result: read() }));
  return textForm("Its result, if it took effect", asResult, el("button", "Use this result"), rerun);
}

function textForm(label, answerWith, ...buttons) {
  const text = el("textarea", { rows: 2, required: true });
  const handlers = { onsubmit: answerWith(() => text.value), onkeydown: submitOnCtrlEnter };
  return el("form.stack", handlers, field(label, text), el("div.actions", ...buttons));
}
