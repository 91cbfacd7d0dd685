// @ts-check
// Names come from clients, so they reach the document as text nodes only.

/**
 * @typedef {{rows: (string|number)[][], total: number}} Table
 * @typedef {{version: string, upstream: string, problems: string[]|null, time: number,
 *   figures: Record<string, number>, tables: Record<string, Table>}} Status
 * @typedef {{time: number, figures: Record<string, number>}} Sample
 * @typedef {(value: number) => string} Format
 * @typedef {{title: string, format: Format, series: Record<string, string>,
 *   table?: {name: string, columns: Record<string, Format|null>, empty: string}}} Panel
 */

const pollMilliseconds = 1000;
const longestSpanMilliseconds = 5 * 60 * 1000;

/** @type {Format} */
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
/** @type {Format} */
const seconds = (value) => `${value.toLocaleString("en", { maximumFractionDigits: 2 })} s`;
/** @type {Format} */
const percent = (value) => `${count(value * 100)}%`;
/** @type {Format} */
function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${count(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @type {[string, string, Format][]} */
const headline = [
  ["Clients", "clients", count],
  ["Listeners", "listeners", count],
  ["Pooled backends", "backends", count],
  ["Losses since start", "losses", count],
  ["Postgres's NOTIFY queue", "queueUsage", percent],
];

/** @type {Panel[]} */
const panels = [
  {
    title: "Pools", format: count, series: { active: "active backends", idle: "idle backends", waiting: "waiting clients" },
    table: {
      name: "pools", empty: "No pool is open.",
      columns: { database: null, role: null, mode: null, clients: count, waiting: count, active: count, idle: count, size: count },
    },
  },
  { title: "Transactions per second", format: count, series: { transactionsRate: "all databases" } },
  {
    title: "Notifications per second", format: count, series: { deliveredRate: "delivered", receivedRate: "received" },
    table: { name: "channels", empty: "Nobody listens.", columns: { database: null, channel: null, listeners: count, notifications: count } },
  },
  {
    title: "Slow listeners", format: bytes, series: { queued: "queued for all", maxLag: "for the slowest" },
    table: { name: "slow", empty: "Every listener is up to date.", columns: { database: null, role: null, application: null, address: null, lag: bytes } },
  },
  {
    title: "Job queues", format: count, series: { ready: "ready", inProgress: "in progress" },
    table: {
      name: "queues", empty: "No queue has jobs.",
      columns: { database: null, queue: null, pending: count, ready: count, "in progress": count, failed: count },
    },
  },
  {
    title: "Relay lag", format: seconds, series: { relayLag: "the slowest relay" },
    table: { name: "relays", empty: "No relay is configured.", columns: { relay: null, table: null, to: null, state: null, relayed: count, lag: seconds } },
  },
];

/** @type {Sample[]} */
const samples = [];

/**
 * @param {string} tag with the prefix "svg:" for an element of a plot
 * @param {Record<string, string|number>} attributes
 * @param {(Node|string)[]} children
 * @returns {Element}
 */
function element(tag, attributes, ...children) {
  const made = tag.startsWith("svg:") ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/** @type {(id: string, children: (Node|string)[]) => void} */
function fill(id, children) {
  const parent = /** @type {HTMLElement} */ (document.getElementById(id));
  // Replacing text that is being selected would make names impossible to copy.
  const selection = document.getSelection();
  if (selection?.isCollapsed === false && parent.contains(selection.anchorNode)) return;
  parent.replaceChildren(...children);
}

/** @type {(status: Status) => Sample} */
function record({ time, figures }) {
  const previous = samples.at(-1);
  figures.backends = (figures.active ?? 0) + (figures.idle ?? 0);
  if (previous && time > previous.time) {
    for (const counter of ["transactions", "received", "delivered"]) {
      // A counter falls when the server restarts.
      const growth = Math.max(0, (figures[counter] ?? 0) - (previous.figures[counter] ?? 0));
      figures[`${counter}Rate`] = (growth * 1000) / (time - previous.time);
    }
  }
  const sample = { time, figures };
  samples.push(sample);
  while (samples[0].time < time - longestSpanMilliseconds) samples.shift();
  return sample;
}

/** @type {(peak: number, format: Format) => number} the top of an axis whose half is a round number too */
function axisTop(peak, format) {
  if (format === bytes) return 2 ** Math.ceil(Math.log2(Math.max(1024, peak)));
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, peak)));
  return magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= peak) ?? 10);
}

/** @type {(panel: Panel, now: number) => Element} */
function plot(panel, now) {
  const [width, left, top, bottom] = [600, 62, 8, 108];
  const keys = Object.keys(panel.series);
  const span = Math.min(longestSpanMilliseconds, Math.max(30_000, now - samples[0].time));
  const ceiling = axisTop(Math.max(...samples.flatMap((sample) => keys.map((key) => sample.figures[key] ?? 0))), panel.format);
  /** @type {(value: number) => number} */
  const y = (value) => bottom - (value / ceiling) * (bottom - top);
  /** @type {(time: number) => number} */
  const x = (time) => width - ((now - time) / span) * (width - left);
  return element("svg:svg", { viewBox: `0 0 ${width} ${bottom + 18}`, role: "img", "aria-label": panel.title },
    ...[0, ceiling / 2, ceiling].flatMap((value) => [
      element("svg:line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      element("svg:text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, panel.format(value)),
    ]),
    element("svg:text", { x: left, y: bottom + 15 }, `${Math.round(span / 1000)} s ago`),
    element("svg:text", { x: width, y: bottom + 15, "text-anchor": "end" }, "now"),
    ...keys.map((key, index) => element("svg:polyline", {
      class: `series-${index}`,
      points: samples.map((sample) => `${x(sample.time).toFixed(1)},${y(sample.figures[key] ?? 0).toFixed(1)}`).join(" "),
    })).reverse());
}

/** @type {(layout: NonNullable<Panel["table"]>, content: Table|undefined) => Element} */
function table(layout, content) {
  if (!content) return element("p", { class: "note" }, layout.empty);
  const formats = Object.values(layout.columns);
  /** @type {(tag: string, cells: (string|number)[]) => Element} */
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell, index) => {
    const format = formats[index];
    return element(tag, format ? { class: "number" } : { title: cell }, format && typeof cell === "number" ? format(cell) : String(cell));
  }));
  const hidden = content.total - content.rows.length;
  return element("div", { class: "table" },
    element("table", { id: layout.name }, row("th", Object.keys(layout.columns)), ...content.rows.map((cells) => row("td", cells))),
    hidden > 0 ? element("p", { class: "note" }, `The admin console shows ${count(hidden)} more.`) : "");
}

/** @type {(status: Status) => void} */
function render(status) {
  const { time, figures } = record(status);
  fill("server", [`${status.version}, in front of ${status.upstream}`]);
  fill("problems", (status.problems ?? []).map((problem) => element("li", {}, problem)));
  fill("headline", headline.map(([label, key, format]) =>
    element("div", {}, element("dt", {}, label), element("dd", { id: key }, format(figures[key] ?? 0)))));
  fill("panels", panels.map((panel) => element("section", {},
    element("h2", {}, panel.title),
    element("p", { class: "legend" }, ...Object.entries(panel.series).map(([key, label], index) =>
      element("span", { class: `series-${index}` }, `${label}: ${panel.format(figures[key] ?? 0)}`))),
    plot(panel, time),
    panel.table ? table(panel.table, status.tables[panel.table.name]) : "")));
}

/** @returns {Promise<void>} */
async function poll() {
  try {
    // fetch refuses a URL with a password in it, which the document's own may have.
    const response = await fetch(new URL("page.json", location.origin + location.pathname), { signal: AbortSignal.timeout(15_000) });
    if (!response.ok) throw new Error(await response.text());
    render(await response.json());
  } catch (error) {
    fill("problems", [element("li", {}, `pgherald does not answer, so these figures are old (${error}).`)]);
  }
  setTimeout(poll, pollMilliseconds);
}

poll();
