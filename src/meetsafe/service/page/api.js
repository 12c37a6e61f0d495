// Requests to the service. Every way in which one can fail becomes a Failure with its own reason.

import { sentence } from "./format.js";
import { authorization } from "./token.js";

// A proxy's refusals have no reason of the service's in them.
const REASONS = {
  413: "The file is too large for the service, or for a proxy in front of it",
  500: "The service failed; its log says why",
  502: "A proxy could not reach the service",
  503: "The service is not available",
  504: "A proxy gave up waiting for the service",
};

export class Failure extends Error {
  /** `status` is the HTTP status, if there was one, and `wait` is Retry-After in seconds. */
  constructor(message, status = null, wait = null) {
    super(message);
    Object.assign(this, { status, wait });
  }
}

/** Return the reply's JSON, provided that it has the key `expected`. */
export async function request(path, expected, seconds, options = {}) {
  let response;
  try {
    const signal = AbortSignal.timeout(1000 * seconds);
    response = await fetch(path, { ...options, signal, headers: authorization() });
  } catch (error) {
    if (error.name === "TimeoutError") {
      throw new Failure(`The service did not answer within ${seconds} seconds.`);
    }
    throw new Failure("The service could not be reached.");
  }
  const reply = await response.json().catch(() => null);
  if (reply?.[expected]) return reply;
  const wait = Number(response.headers.get("Retry-After")) || null;
  throw new Failure(reason(response, reply), response.status, wait);
}

function reason({ ok, status }, reply) {
  if (ok) return "The reply did not come from MeetSafe. A proxy may want you to sign in.";
  if (typeof reply?.detail === "string") return sentence(reply.detail);
  return `${REASONS[status] ?? "The request was refused"} (HTTP ${status}).`;
}
