// Numbers, times and values as people read them.

const STATUSES = { paused: "Waiting", completed: "Completed", running: "Running", failed: "Failed",
  cancelled: "Cancelled", interrupted: "Interrupted", stopped: "Did not finish" };

export const statusName = status => STATUSES[status] ?? status;

const numbers = new Intl.NumberFormat("en");
export const count = number => numbers.format(number);

export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
}

/** Null means that the model has no known price, which is not the same as free. */
export function dollars(cost) {
  if (cost === null) return "unknown";
  if (cost > 0 && cost < 0.0001) return "<$0.0001";
  return `$${cost.toFixed(cost && cost < 1 ? 4 : 2)}`;
}

export const tokens = usage => (usage.estimated ? "~" : "") + count(usage.total_tokens);

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 1440) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time * 1000).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

export const moment = time =>
  new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const asText = value => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export const oneLine = text => text.slice(0, 240).replace(/\s+/g, " ");

export const argumentLine = values =>
  oneLine(Object.entries(values).map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(", "));

/** Agents, tasks and crews answer with `raw` and `json`. A flow may return anything. */
export const outputText = output => asText(typeof output?.raw === "string" ? (output.json ?? output.raw) : output);

/** Keeps the digits of a large integer: a person must not approve a rounded id. */
export function parseJson(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  const isRounded = value => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, { source }) => (isRounded(value) ? JSON.rawJSON(source) : value));
}

/** What a person typed where a JSON object is due. */
export function parseObject(text, what) {
  let value;
  try {
    value = parseJson(text);
  } catch (error) {
    throw new Error(`${what} must be valid JSON. ${error.message}`);
  }
  if (!text.trimStart().startsWith("{")) throw new Error(`${what} must be a JSON object, like {"name": "value"}.`);
  return value;
}
