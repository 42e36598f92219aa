// A run's events folded into a tree of steps. It knows nothing of the page.

import { asText } from "./format.js";

const STARTS = {
  crew_kickoff_started: "crew", task_started: "task", agent_execution_started: "agent",
  lite_agent_execution_started: "agent", llm_call_started: "llm", tool_usage_started: "tool",
  llm_guardrail_started: "guardrail", flow_started: "flow", method_execution_started: "method",
  human_feedback_requested: "question", flow_input_requested: "question", memory_query_started: "lookup",
  memory_save_started: "lookup", knowledge_query_started: "lookup", step_started: "step",
};
const ENDS = new RegExp(
  "^(?:step|crew_kickoff|task|(?:lite_)?agent_execution|llm_call|llm_guardrail|tool_usage|flow|method_execution" +
    "|human_feedback|flow_input|memory_query|memory_save|knowledge_query)" +
    "_(completed|finished|received|failed|error|cancelled|paused)$",
);
const OUTCOMES = { failed: "failed", error: "failed", cancelled: "cancelled", paused: "paused" };
/** What a run's last event makes of the steps that are still open. A journal records no end for them. */
const LEFT_OPEN = { run_paused: "paused", run_cancelled: "cancelled", run_failed: "stopped",
  run_completed: "stopped", run_interrupted: "stopped" };
const PLACE = ["type", "run_id", "path", "parent", "time", "agent_role", "task_index", "task_name"];

export class Trace {
  steps = new Map();
  /** The steps that changed since the page last drew. */
  changed = new Set();
  /** The status of each method of the outermost flow. */
  methods = new Map();
  usage = { total_tokens: 0, prompt_tokens: 0, completion_tokens: 0, successful_requests: 0 };
  isRecorded = false;
  /** Seconds of work up to the last event. The clock stands still while the run waits for a person. */
  elapsed = 0;
  #lastTime = null;
  #heardAt = 0;
  #isStopped = true;

  /** Reads on from the last event by the browser's clock, which need not agree with the server's. */
  get now() {
    return this.elapsed + (this.#isStopped ? 0 : (performance.now() - this.#heardAt) / 1000);
  }

  add(event) {
    const { type } = event;
    if (Object.hasOwn(LEFT_OPEN, type)) return this.#closeAll(LEFT_OPEN[type]);
    if (!event.path) return;
    const step = this.#stepAt(event.path, event.parent);
    this.changed.add(step);
    if (type === "llm_stream_chunk") return step.chunks.push(event.chunk);
    if (type === "llm_thinking_chunk") return step.thoughts.push(event.chunk);
    this.#tick(event);
    step.revision++;
    if (type === "llm_stream_reset") Object.assign(step, { chunks: [], thoughts: [] });
    else if (Object.hasOwn(STARTS, type)) this.#start(step, event);
    else if (ENDS.test(type)) this.#end(step, event);
    else step.notes.push(noteOf(event));
  }

  #tick({ time, recorded, type }) {
    this.isRecorded ||= Boolean(recorded);
    const wasWaiting = this.#isStopped || (recorded && type === "human_feedback_received");
    if (!wasWaiting) this.elapsed += Math.max(0, time - this.#lastTime) || 0;
    this.#lastTime = Math.max(time ?? 0, this.#lastTime);
    this.#heardAt = performance.now();
    this.#isStopped = false;
  }

  #stepAt(path, parentPath = path.slice(0, Math.max(0, path.lastIndexOf("/")))) {
    if (!this.steps.has(path)) {
      const parent = parentPath ? this.#stepAt(parentPath) : null;
      const step = { path, parent, depth: parent ? parent.depth + 1 : 0, kind: "step", status: "completed",
        began: this.elapsed, ended: this.elapsed, facts: {}, chunks: [], thoughts: [], notes: [], revision: 0 };
      this.steps.set(path, step);
      this.changed.add(step);
    }
    return this.steps.get(path);
  }

  #start(step, event) {
    if (step.facts.type === undefined) step.began = this.elapsed; // or else it goes on after a pause
    const kind = event.type === "step_started" ? step.kind : STARTS[event.type];
    Object.assign(step, { kind, ended: null, chunks: [], thoughts: [] });
    step.facts = { ...step.facts, error: undefined, ...event };
    this.#setStatus(step, "running");
  }

  #end(step, event) {
    Object.assign(step.facts, event);
    step.ended = this.elapsed;
    if (event.error && step.parent) step.parent.innerError = event.error;
    for (const name in event.usage && this.usage) this.usage[name] += event.usage[name];
    this.#setStatus(step, event.success === false ? "failed" : (OUTCOMES[ENDS.exec(event.type)[1]] ?? "completed"));
  }

  #closeAll(status) {
    this.#isStopped = true;
    for (const step of this.steps.values()) {
      if (step.status !== "running" && step.status !== "paused") continue;
      step.ended ??= this.elapsed;
      step.revision++;
      this.#setStatus(step, status);
      this.changed.add(step);
    }
  }

  #setStatus(step, status) {
    step.status = status;
    // The review of a method's output is a step beside the method, with the question inside it.
    const reviewed = step.depth === 2 && step.facts.request?.metadata?.method_name;
    const method = step.depth === 1 ? step.facts.method_name : reviewed;
    if (method) this.methods.set(method, status);
  }
}

function noteOf(event) {
  if (event.type === "llm_call_retry") return `Attempt ${event.attempt} failed, so it is tried again. ${event.error}`;
  if (event.type === "agent_handoff") return `Handed over from ${event.from_agent} to ${event.to_agent}.`;
  const own = Object.entries(event).filter(([name]) => !PLACE.includes(name));
  return [event.type, ...own.map(([name, value]) => `${name}: ${asText(value)}`)].join(" · ");
}
