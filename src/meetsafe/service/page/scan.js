// Sending one file to be judged.

import { request } from "./api.js";
import { count, duration, sentence } from "./format.js";
import { tokenProblem } from "./token.js";

const TIMEOUT_SECONDS = 120;
// A busy service is asked this many times in all, if it names a wait no longer than this.
const ATTEMPTS = 3;
const LONGEST_WAIT_SECONDS = 5;

/** Return the file's row. After a failure it has an `error`, and any HTTP `status`. */
export async function scan(file, { asTraffic, maxBytes }) {
  // The service hangs up on a body that is too long, and a browser may then lose its reply.
  if (file.size > maxBytes) {
    return { error: `The file is past the service's limit of ${count(maxBytes, "byte")}.` };
  }
  if (!(await isReadable(file))) {
    return { error: "The browser cannot read this file. If it has changed, choose it again." };
  }
  const body = new FormData();
  body.append("image", file, file.name);
  try {
    const [row] = (await post(asTraffic ? "v1/scan" : "v1/try", body, ATTEMPTS)).results;
    return typeof row.flagged === "boolean" ? row : { error: sentence(row.error) };
  } catch (failure) {
    return { error: advice(failure), status: failure.status };
  }
}

const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(Boolean, () => false);

async function post(path, body, attempts) {
  try {
    return await request(path, "results", TIMEOUT_SECONDS, { method: "POST", body });
  } catch (failure) {
    const isBrief = failure.wait && failure.wait <= LONGEST_WAIT_SECONDS;
    if (!isBrief || attempts === 1) throw failure;
    await new Promise((resume) => setTimeout(resume, 1000 * failure.wait));
    return post(path, body, attempts - 1);
  }
}

function advice({ status, message, wait }) {
  if (status === 401) return tokenProblem();
  if (status !== 429) return message;
  const later = wait ? `, or wait ${duration(wait)}` : "";
  return `${message} Tick “Count them as traffic” and retry${later}.`;
}
