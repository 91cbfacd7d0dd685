/** @typedef {(value: number) => string} Format */

/** @type {Format} */
export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/** @type {(value: number, noun: string) => string} */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @type {Format} */
export function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${count(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @type {Format} */
export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${Math.ceil(seconds * 1000)} ms`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${count(Math.round(seconds / 86400))} days`;
}

/** @type {Format} never rounds, since a limit's period is a setting */
export function period(seconds) {
  if (seconds % 86400 === 0) return counted(seconds / 86400, "day");
  if (seconds % 3600 === 0) return `${seconds / 3600} h`;
  return seconds % 60 === 0 && seconds > 60 ? `${seconds / 60} min` : `${seconds} s`;
}

/** @type {(value: number|null, format: Format) => string} */
export const orUnknown = (value, format) => (value === null ? "unknown" : format(value));

/** @type {(message: string) => string} */
export const sentence = (message) => message.replace(/^(?!pgherald)./, (letter) => letter.toUpperCase());

/** @type {(time: string) => string} */
export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  if (Number.isNaN(seconds)) return time;
  if (Math.abs(seconds) < 1) return "now";
  return seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
}

/** @type {(time: string) => string} in the reader's time zone */
export const absolute = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });

/** @type {(status: string) => string} */
export const statusName = (status) => status.replaceAll("_", " ");
