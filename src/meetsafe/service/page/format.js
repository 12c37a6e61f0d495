// Numbers, times and classes as words.

export const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const count = (value, one, many = `${one}s`) =>
  `${number(value)} ${value === 1 ? one : many}`;

export const percent = (share) =>
  share.toLocaleString("en", { style: "percent", maximumSignificantDigits: share < 0.1 ? 2 : 3 });

export const className = (label, name) => name ?? `class ${label}`;

/** A time in the viewer's zone, with the date unless it is today. */
export function time(seconds) {
  const date = new Date(1000 * seconds);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? {} : { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return date.toLocaleString("en", { ...day, ...clock });
}

export function duration(seconds) {
  if (seconds >= 7200) return count(seconds / 3600, "hour");
  return count(Math.ceil(seconds / 60), "minute");
}

/** Turn a clause into a sentence. */
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
