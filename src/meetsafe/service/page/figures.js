// The traffic's totals, charts and tables.

import { drawChart } from "./chart.js";
import { byId, element, fill, setText } from "./dom.js";
import { className, count, duration, number, percent, sentence, time } from "./format.js";
import { isCovered, meaning } from "./why.js";

export function showFigures(traffic) {
  showTotals(traffic);
  showTimeline(traffic);
  const withheld = traffic.breakdown === "withheld";
  byId("withheld").hidden = !withheld;
  byId("breakdown").hidden = withheld;
  if (!withheld) showBreakdown(traffic.breakdown, traffic.total);
  const now = time(Date.now() / 1000);
  setText("updated", `Updated at ${now}. The service started at ${time(traffic.started)}.`);
}

function showTotals({ total, animations, trials, alarm_rate, harmless_only }) {
  const figure = (id, value, note) => fill(id, element("b", "", value), note);
  const among = count(total.covered, "image") + (harmless_only ? " with a harmless label" : "");
  const share = total.covered ? percent(total.flagged / total.covered) : "–";
  const expected = number(alarm_rate * total.covered);
  figure("total-images", number(total.images), `${number(total.errors)} could not be checked`);
  figure("total-flagged", share, `${number(total.flagged)} of ${among}`);
  figure("total-promised", percent(alarm_rate), `about ${expected} flags if all are clean`);
  figure("total-animations", number(animations.images), `${number(animations.flagged)} flagged`);
  byId("total-animations").parentElement.hidden = animations.images === 0;
  figure("total-trials", number(trials.images), `${number(trials.flagged)} flagged`);
}

function showTimeline({ timeline, step_seconds, alarm_rate }) {
  const expected = (step) => alarm_rate * step.covered;
  const describe = (step) =>
    `${time(step.start)}: ${number(step.flagged)} of ${count(step.images, "image")} flagged, ` +
    `${number(expected(step))} expected`;
  const each = step_seconds === 60 ? "minute" : duration(step_seconds);
  setText("flag-title", `Flags per ${each}`);
  setText("image-title", `Images per ${each}`);
  drawChart("flag-chart", timeline, { bar: (step) => step.flagged, mark: expected, describe });
  drawChart("image-chart", timeline, { bar: (step) => step.images, describe });
  const steps = timeline.filter((step) => step.images).reverse();
  fillTable("steps", "No images", steps, (step) => [
    noted(time(step.start), step.drift ? "Drift" : ""),
    ...[step.images, step.flagged, expected(step)].map(number),
  ]);
}

function showBreakdown({ signals, classes, more_classes, harmless }, total) {
  fillTable("signals", "No flags", signals, ({ signal, flagged }) => [
    noted(signal, sentence(meaning(signal))),
    number(flagged),
    percent(flagged / total.flagged),
  ]);
  fillTable("classes", "No images", classes, ({ label, class_name, images, flagged }) => [
    noted(className(label, class_name), isCovered(label, harmless) ? "" : "Never flagged"),
    number(images),
    number(flagged),
    percent(flagged / images),
  ]);
  const others = count(more_classes, "other class has", "other classes have");
  setText("more-classes", more_classes ? `${others} no more flags than these.` : "");
}

const noted = (text, note) => element("div", "", text, element("small", "quiet", note));

function fillTable(id, whenEmpty, items, cellsOf) {
  const rows = items.length ? items.map(cellsOf) : [[whenEmpty]];
  const row = (cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  fill(id, ...rows.map(row));
}
