// Keeping the traffic view up to date.

import { Failure, request } from "./api.js";
import { byId } from "./dom.js";
import { showDrift, showDriftUnknown } from "./drift.js";
import { showFigures } from "./figures.js";
import { showToken } from "./token.js";

const REFRESH_SECONDS = 4;
const TIMEOUT_SECONDS = 15;

/** The service's latest report, or null before the first. */
export let traffic = null;
let timer;
let asked = 0;

/** Update the view now, and again every few seconds. Return whether the service answered. */
export async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const path = `v1/traffic?period=${byId("period").value}`;
  const reply = await request(path, "timeline", TIMEOUT_SECONDS).catch((failure) => failure);
  // A later request, perhaps with another period or token, has taken over.
  if (turn !== asked) return false;
  timer = setTimeout(refresh, 1000 * REFRESH_SECONDS);
  const failed = reply instanceof Failure;
  if (failed) showFailure(reply);
  else show(reply);
  byId("figures").classList.toggle("stale", failed);
  return !failed;
}

function show(reply) {
  traffic = reply;
  showToken(true);
  showDrift(traffic);
  showFigures(traffic);
  byId("figures").hidden = false;
}

function showFailure({ status, message }) {
  if (status === 401) {
    showToken(false);
    showDriftUnknown("Traffic and drift are withheld", "Enter the service's token to see them.");
    byId("figures").hidden = true;
  } else {
    const stale = byId("figures").hidden ? "" : " The figures below are out of date.";
    showDriftUnknown("Drift is unknown", message + stale);
  }
}
