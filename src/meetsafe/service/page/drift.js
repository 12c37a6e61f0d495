// The drift notice. "No drift" is shown only when the service has just said so.

import { byId, setText } from "./dom.js";
import { number, time } from "./format.js";

function show(kind, state, details) {
  byId("drift").className = kind;
  setText("drift-state", state);
  setText("drift-details", details);
  document.title = kind === "active" ? "Drift · MeetSafe" : "MeetSafe";
}

export function showDrift({ drift, drift_ended, last_image, alarm_rate, harmless_only }) {
  if (last_image === null) {
    show("", "No traffic yet", "Images sent to /v1/scan will show here.");
    return;
  }
  const latest = `The latest image came at ${time(last_image)}.`;
  if (drift === null) {
    const ended = drift_ended === null ? "" : `The last drift ended at ${time(drift_ended)}. `;
    show("none", "No drift", ended + latest);
    return;
  }
  const images = harmless_only ? "images with a harmless label" : "images";
  show(
    "active",
    `Drift since ${time(drift.began)}`,
    `${number(drift.flagged)} of the last ${number(drift.window)} ${images} were flagged, where ` +
      `about ${number(alarm_rate * drift.window)} are expected, most often by the signal ` +
      `“${drift.signal}”. ${latest} Either their source has changed or they are attacked. Find ` +
      "out who sends them, and recalibrate only on images that you know to be clean.",
  );
}

export const showDriftUnknown = (state, reason) => show("", state, reason);
