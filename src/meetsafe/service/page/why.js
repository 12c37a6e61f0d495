// The reasons for a verdict, in words.

import { className, percent } from "./format.js";

// A model that crops at all keeps more than this of an ordinary photo.
const LITTLE_SEEN = 0.5;
const MEANINGS = {
  noise: "the image has more fine noise than clean images do",
  "low-margin": "the model barely prefers its answer to another class",
  "view-margin": "the model's answer is weak on a slightly moved copy of the image",
  "view-drop": "the model's confidence falls when the image is moved slightly",
  imprint: "the pixels carry a trace of the model's gradients, as attacks leave",
  squeezing: "the model's answer changes when the image is smoothed or has fewer colours",
  whitening: "the pixels vary in ways that those of clean images do not",
  backbone: "the sentinel gives the model's answer too little support",
  "backbone-drop": "the model is far surer of its answer than the sentinel is",
  sentinel: "the robust sentinel gives the model's answer too little support",
};
const OTHER_MEANING = "the image scores higher on this signal than clean images do";

/** Several robust sentinels are called "sentinel", "sentinel-2" and so on. */
export const meaning = (signal) => MEANINGS[signal.replace(/-\d+$/, "")] ?? OTHER_MEANING;

export const isCovered = (label, harmless) => harmless.length === 0 || harmless.includes(label);

export function why(row, harmless) {
  if ("error" in row) return row.error;
  return `${whatWasSeen(row)} ${reason(row, harmless)}`.trim();
}

function whatWasSeen({ label, class_name, sentinel_label, sentinel_class_name }) {
  const model = `The model sees “${className(label, class_name)}”`;
  if (sentinel_label == null) return `${model}.`;
  if (sentinel_label === label) return `${model}, and so does the sentinel.`;
  return `${model}, but the sentinel sees “${className(sentinel_label, sentinel_class_name)}”.`;
}

function reason({ flagged, signal, label, sentinel_label }, harmless) {
  if (flagged) {
    if (!signal) return "The image looks attacked; the service withholds the reason.";
    return `It was flagged because ${meaning(signal)}.`;
  }
  if (!isCovered(label, harmless)) return "Only images with a harmless label are ever flagged.";
  return (sentinel_label ?? label) === label ? "" : "The doubt is too slight for a flag.";
}

export function details({ signal, p_value, seen, frames, frame, frame_labels }) {
  const parts = signal ? [`Signal: ${signal}.`] : [];
  if (p_value < 1) parts.push(`${percent(p_value)} of clean images look at least this suspicious.`);
  if (seen >= LITTLE_SEEN) parts.push(`The model's crop keeps ${percent(seen)} of the picture.`);
  if (frames) parts.push(`All ${frames} frames were checked.`);
  if (frame != null) parts.push(`Frame ${frame + 1} is the most suspicious.`);
  if (frame_labels?.length > 1) parts.push(`The frames have ${frame_labels.length} labels.`);
  return parts.join(" ");
}

/** What the verdict does not cover. */
export function caveat({ seen }) {
  if (!(seen < LITTLE_SEEN)) return "";
  return `Only ${percent(seen)} of this picture was seen and checked; the rest was cropped away.`;
}
