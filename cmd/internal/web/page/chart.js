import { h } from "./dom.js";
import { bytes, orUnknown } from "./format.js";
import { isStale } from "./health.js";
import { redraw } from "./route.js";

/**
 * @typedef {import("./format.js").Format} Format
 * @typedef {{label: string, values: (number|null)[]}} Series null is unknown
 */

const span = 15 * 60 * 1000;

/** @type {number|null} where the pointer is, from 0 to 1; all charts follow it */
let pointer = null;

/** @type {(peak: number, format: Format) => number} the top of an axis whose half is a round number too */
function axisTop(peak, format) {
  if (format === bytes) return 2 ** Math.ceil(Math.log2(Math.max(1024, peak)));
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, peak)));
  return magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= peak) ?? 10);
}

/** @type {(event: PointerEvent) => void} */
function follow(event) {
  const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
  pointer = event.type === "pointerleave" ? null : (event.clientX - left) / width;
  redraw();
}

/** @type {(xs: number[], values: (number|null)[], top: number) => string} a path with a gap for each unknown value */
function trace(xs, values, top) {
  const steps = values.map((value, i) => {
    if (value === null) return "";
    const point = `${xs[i].toFixed(4)},${(1 - value / top).toFixed(3)}`;
    return (values[i - 1] ?? null) === null ? `M${point}h0` : `L${point}`; // h0 makes a lone value a dot
  });
  return steps.join("");
}

/** @type {(title: string, format: Format, times: number[], series: Series[]) => HTMLElement} */
export function chart(title, format, times, series) {
  const now = times[times.length - 1];
  const shownSpan = Math.min(span, Math.max(60_000, Math.ceil((now - times[0]) / 60_000) * 60_000));
  const peak = Math.max(0, ...series.flatMap(({ values }) => values.map((value) => value ?? 0)));
  const top = axisTop(peak, format);
  const xs = times.map((time) => Math.max(0, 1 - (now - time) / shownSpan));
  const at =
    pointer === null
      ? times.length - 1
      : Math.max(
          0,
          xs.findLastIndex((x) => x <= (pointer ?? 1)),
        );
  const lines = series.map(({ values }, index) => h("svg:path", { class: `series-${index}`, d: trace(xs, values, top) }));
  const plot = h(
    "svg:svg",
    {
      viewBox: "0 0 1 1",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title}: at most ${format(peak)}`,
      onpointermove: follow,
      onpointerleave: follow,
    },
    [0, 0.5, 1].map((y) => h("svg:line", { x1: 0, x2: 1, y1: y, y2: y })),
    lines.reverse(),
    pointer !== null && h("svg:line", { class: "pointer", x1: xs[at], x2: xs[at], y1: 0, y2: 1 }),
  );
  return h(
    "section",
    { class: "card chart" },
    h("h2", {}, title),
    h(
      "p",
      { class: "legend" },
      series.map(({ label, values }, index) =>
        h("span", { class: `series-${index}` }, `${label} `, h("b", {}, orUnknown(values[at], format))),
      ),
    ),
    h(
      "div",
      { class: "y-axis" },
      [top, top / 2, 0].map((value) => h("span", {}, format(value))),
    ),
    plot,
    h(
      "div",
      { class: "x-axis" },
      h("span", {}, `${shownSpan / 60_000} min ${isStale() ? "earlier" : "ago"}`),
      h("span", {}, pointer === null && !isStale() ? "now" : new Date(times[at]).toLocaleTimeString()),
    ),
  );
}
