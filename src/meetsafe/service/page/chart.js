// A bar chart over the steps of the timeline.

import { element, fill } from "./dom.js";
import { number, time } from "./format.js";

/** `bar` and `mark` give a step's two heights, and `describe` its tooltip. */
export function drawChart(id, timeline, { bar, mark = () => 0, describe }) {
  const top = roundUp(Math.max(1, ...timeline.map(bar), ...timeline.map(mark)));
  const steps = timeline.map((step) => {
    const column = element("div", "step");
    column.classList.toggle("drift", step.drift);
    column.classList.toggle("marked", mark(step) > 0);
    column.style.setProperty("--bar", bar(step) / top);
    column.style.setProperty("--mark", mark(step) / top);
    column.title = describe(step);
    return column;
  });
  const middle = timeline[timeline.length / 2];
  fill(
    id,
    labels("scale", number(top), "0"),
    element("div", "bars", ...steps),
    labels("times", time(timeline[0].start), time(middle.start), "now"),
  );
}

const labels = (className, ...texts) =>
  element("div", className, ...texts.map((text) => element("span", "", text)));

/** Round up to one significant digit. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / unit) * unit;
}
