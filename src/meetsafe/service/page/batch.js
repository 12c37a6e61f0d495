// The files being tried: their queue, progress and summary, and the buttons that act on them.

import { byId, setText } from "./dom.js";
import { count, number } from "./format.js";
import { Result } from "./result.js";
import { scan } from "./scan.js";
import { refresh, traffic } from "./traffic.js";

const AT_ONCE = 3;
// After one of these statuses, the other files would be refused too.
const REFUSES_ALL = [401, 403, 429];

const results = new Set();
const queue = [];
let working = 0;

const ofKind = (kind) => [...results].filter((result) => result.kind === kind);

export function add(files) {
  const added = files.map((file) => new Result(file, (result) => retry([result])));
  for (const result of added) results.add(result);
  enqueue(added);
}

export function retryAfterToken() {
  enqueue(ofKind("error").filter(({ row }) => row.status === 401));
}

export function connectButtons() {
  byId("retry").addEventListener("click", () => retry(ofKind("error")));
  byId("stop").addEventListener("click", () => {
    giveUp({ error: "You stopped the batch." });
    byId("summary").focus();
  });
  byId("clear").addEventListener("click", () => {
    queue.length = 0;
    for (const result of results) result.remove();
    results.clear();
    setText("choice-note", "");
    summarise();
    byId("choose-files").focus();
  });
}

function retry(failed) {
  enqueue(failed);
  // The button that had the focus is now hidden.
  byId("summary").focus();
}

function enqueue(waiting) {
  for (const result of waiting) result.show(null);
  queue.push(...waiting);
  while (working < AT_ONCE && queue.length) work();
  summarise();
}

async function work() {
  working++;
  while (queue.length) {
    const result = queue.shift();
    const options = { asTraffic: byId("as-traffic").checked, maxBytes: traffic?.max_body };
    const row = await scan(result.file, options);
    if (!results.has(result)) continue;
    result.show(row, traffic?.breakdown.harmless);
    if (REFUSES_ALL.includes(row.status)) giveUp(row);
    summarise();
  }
  if (--working === 0) refresh();
}

function giveUp(row) {
  for (const result of queue.splice(0)) result.show(row);
  summarise();
}

function summarise() {
  const kinds = ["error", "flagged", "passed", "waiting"];
  const [errors, flagged, passed, waiting] = kinds.map((kind) => ofKind(kind).length);
  const done = results.size - waiting;
  const files = (waiting ? `${number(done)} of ` : "") + count(results.size, "file");
  const outcomes = `${number(errors)} not checked, ${number(flagged)} flagged`;
  setText("summary", `${files}: ${outcomes}, ${number(passed)} passed.`);
  byId("summary").setAttribute("aria-busy", waiting > 0);
  Object.assign(byId("progress"), { max: results.size || 1, value: done, hidden: !waiting });
  byId("batch").hidden = results.size === 0;
  byId("stop").hidden = queue.length === 0;
  byId("retry").hidden = errors === 0;
}
