// What to say about a step: its name, a line beside that, and all that is known of it.

import { attempt, el, fill, problemLine } from "./dom.js";
import { argumentLine, asText, count, dollars, oneLine, outputText } from "./format.js";

export const REQUEST_NAMES = { approval: "Approval", feedback: "Feedback", question: "Question",
  unknown_outcome: "Unknown outcome" };

export function nameOf({ kind, path, facts }) {
  const key = path.slice(path.lastIndexOf("/") + 1);
  const [word, number] = key.split(":");
  const names = {
    crew: facts.crew_name, flow: facts.flow_name, method: facts.method_name, agent: facts.agent_role,
    llm: facts.model, tool: facts.tool_name, task: facts.task_name ?? `Task ${Number(number) + 1}`,
    question: REQUEST_NAMES[facts.request?.kind ?? word] ?? "Question", guardrail: "Guardrail",
  };
  return key.endsWith(".feedback") ? `Review of ${word}` : (names[kind] ?? key);
}

export function summaryOf({ kind, facts }) {
  if (kind === "question") return oneLine(answerText(facts) ?? facts.request?.message ?? "");
  return argumentLine(facts.tool_args ?? facts.inputs ?? {}) || oneLine(facts.query ?? facts.guardrail ?? "");
}

function answerText({ feedback, request }) {
  if (feedback === undefined) return undefined;
  if (request.kind === "unknown_outcome") return feedback.rerun ? "Run again" : `Result: ${asText(feedback.result)}`;
  if (request.kind !== "approval") return asText(feedback) || "Accepted";
  if (feedback.approved) return feedback.edited ? "Approved with edited arguments" : "Approved";
  return feedback.reason ? `Denied: ${feedback.reason}` : "Denied";
}

/** `loadPrompt` is absent for a caller who may not see prompts. */
export function detailsOf(step, loadPrompt) {
  const { facts } = step;
  const result = facts.output ?? facts.result;
  const rows = {
    Inputs: facts.inputs && Object.keys(facts.inputs).length ? facts.inputs : null,
    Arguments: facts.tool_args ?? facts.request?.arguments,
    Query: facts.query,
    Asked: facts.request?.message,
    Draft: facts.request?.output,
    Answer: answerText(facts),
    [facts.from_cache ? "Cached result" : "Result"]: result == null ? null : outputText(result),
    Tokens: facts.usage && usageLine(facts.usage),
    Cost: step.cost === undefined ? null : dollars(step.cost),
    "Ended with": facts.finish_reason,
    Path: step.path,
  };
  const given = Object.entries(rows).filter(([, value]) => value != null);
  const hasPrompt = loadPrompt && step.kind === "llm" && step.status === "completed";
  return [
    ...given.flatMap(([name, value]) => [el("dt", name), el("dd", el("pre", asText(value)))]),
    ...(hasPrompt ? [el("dt", "Prompt"), promptOnDemand(() => loadPrompt(step.path))] : []),
  ];
}

function usageLine(usage) {
  const parts = { in: usage.prompt_tokens, cached: usage.cached_prompt_tokens, out: usage.completion_tokens,
    reasoning: usage.reasoning_tokens };
  const line = Object.entries(parts).flatMap(([name, number]) => (number ? `${count(number)} ${name}` : []));
  return (line.join(" · ") || "0") + (usage.estimated ? " (estimated)" : "");
}

function promptOnDemand(load) {
  const problem = problemLine();
  const show = attempt(problem, async () => {
    const messages = await load();
    fill(place, messages?.map(messageOf) ?? el("p.soft", "Prompts are kept only while a run is in memory."));
    place.focus({ preventScroll: true });
  });
  const place = el("dd.prompt", { tabindex: -1 }, el("button.small", { onclick: show }, "Show prompt"), problem);
  return place;
}

function messageOf({ role, content, tool_calls: calls }) {
  const parts = Array.isArray(content) ? content.map(part => part.text ?? `[${part.type}]`) : [content];
  const called = (calls ?? []).map(call => `${call.function.name}(${asText(call.function.arguments)})`);
  return el("div", el("span.eyebrow", role), el("pre", [...parts, ...called].filter(Boolean).join("\n")));
}
