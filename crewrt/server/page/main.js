// Start the page, and show what the address names: #/runs/ID, or else the form for a new run.

import { call } from "./api.js";
import { fill, notice } from "./dom.js";
import { Rest, mayPass } from "./follow.js";
import { statusName } from "./format.js";
import { RunList, runLink } from "./run-list.js";
import { RunPage } from "./run-page.js";
import { startPage } from "./start-page.js";

const main = document.querySelector("main");
const runs = new RunList(document.getElementById("runs"));
const setTitle = title => (document.title = `${title} · crewrt`);
let visit = new AbortController();

async function loadCatalog() {
  for (const rest = new Rest(); ; await rest.take()) {
    try {
      return await call("inspector/served");
    } catch (error) {
      fill(main, notice("The inspector can't start", error.message));
      if (!mayPass(error)) return null;
    }
  }
}

function runIdInAddress() {
  try {
    return decodeURIComponent(/^#\/runs\/(.+)/.exec(location.hash)?.[1] ?? "");
  } catch {
    return ""; // a broken escape
  }
}

function route(catalog) {
  visit.abort();
  visit = new AbortController();
  const runId = runIdInAddress();
  runs.select(runId);
  setTitle(runId ? "Run" : "New run");
  if (runId) fill(main, new RunPage(runId, { catalog, signal: visit.signal, onStatus }).element);
  else fill(main, startPage(catalog, id => (location.hash = runLink(id))));
  main.scrollTo(0, 0);
}

function onStatus({ name, status }) {
  setTitle(`${statusName(status)}: ${name}`);
  runs.refresh();
}

document.getElementById("skip").onclick = () => main.focus();
const catalog = await loadCatalog();
if (catalog) {
  route(catalog);
  addEventListener("hashchange", () => {
    route(catalog);
    main.focus({ preventScroll: true });
  });
  runs.keepCurrent(isReached => (document.getElementById("offline").hidden = isReached));
}
