import { get } from "./api.js";
import { listenersLink } from "./channels.js";
import { chart } from "./chart.js";
import { root } from "./clusters.js";
import { h } from "./dom.js";
import { bytes, count, duration, orUnknown } from "./format.js";
import { badge, heading, link, table } from "./parts.js";
import { address } from "./route.js";
import { standbyTables } from "./standbys.js";

/**
 * @typedef {"clients"|"waiting"|"pinned"|"listeners"|"active_backends"|"idle_backends"|"queued_bytes"|"max_lag_bytes"|
 *   "relay_lag_seconds"|"ready"|"in_progress"|"failed"|"transactions"|"received"|"delivered"|"losses"|"streams"} Figure
 * @typedef {"ready"|"in_progress"|"failed"|"relay_lag_seconds"} PostgresFigure null while it is unknown
 * @typedef {Record<Exclude<Figure, PostgresFigure>, number> & Record<PostgresFigure, number|null> & {time: string}} Sample
 * @typedef {{kind: string, severity: string, message: string, hint: string, database?: string, queue?: string,
 *   channel?: string, host?: string}} Concern
 * @typedef {{open: number, resumes: number, resets: Record<string, number>, refusals: Record<string, number>}} Streams
 * @typedef {{database: string, user: string, mode: string, paused: boolean, size: number, clients: number, waiting: number,
 *   active_backends: number, idle_backends: number}} Pool
 * @typedef {{name: string, database: string, table: string, destination: string, state: string, relayed: number,
 *   set_aside: number, lag_ns: number|null}} Relay
 * @typedef {{version: string, upstream: string, attention: Concern[], attention_count: number, now: Sample, history: Sample[],
 *   notify_queue_usage: number|null, pools: Pool[], pool_count: number, relays: Relay[], streams: Streams|null,
 *   standbys: import("./standbys.js").Standbys|null}} Overview
 */

/** Samples are 5 s apart. */
const longestStep = 12_000;

/** @type {Record<string, (concern: Concern) => HTMLElement>} */
const remedies = {
  failed_jobs: ({ database, queue }) => link(address(["jobs", database], { queue, status: "failed" }), "Show failed jobs"),
  blocked_jobs: ({ database, queue }) => link(address(["jobs", database], { queue, status: "blocked" }), "Show blocked jobs"),
  paused_queue: ({ database }) => link(address(["queues", database]), "Show queues"),
  slow_queue: ({ database }) => link(address(["queues", database]), "Show queues"),
  waiting_clients: () => link(address(["clients"]), "Show clients"),
  idle_in_transaction: () => link(address(["clients"], { only: "idle_in_transaction" }), "Show open transactions"),
  pinned_clients: () => link(address(["clients"], { only: "pinned" }), "Show pinned clients"),
  losses: () => link(address(["channels", "losses"]), "Show losses"),
  lag: ({ database = "", channel = "" }) => listenersLink(database, channel, "Show its listeners"),
  set_aside: ({ database }) => link(address(["set-aside", database]), "Show rows"),
};

/** @type {(overview: Overview) => HTMLElement} */
function attention({ attention: concerns, attention_count }) {
  const items = concerns.map((concern) =>
    h(
      "li",
      { class: concern.severity, "data-key": `${concern.kind} ${concern.database} ${concern.queue} ${concern.host}` },
      h("div", {}, h("strong", {}, concern.message), h("span", { class: "faint" }, concern.hint)),
      remedies[concern.kind]?.(concern),
    ),
  );
  return h(
    "ul",
    { class: "card attention", "aria-label": "Needs attention" },
    items.length > 0 ? items : h("li", { class: "fine" }, "Nothing needs attention."),
    attention_count > concerns.length && h("li", {}, `And ${count(attention_count - concerns.length)} more of these kinds.`),
  );
}

/** @type {(overview: Overview) => HTMLElement} */
function charts({ history, now, relays }) {
  // A rate over less than a second would be mostly noise.
  const taken = [...history.filter(({ time }) => Date.parse(now.time) - Date.parse(time) >= 1000), now];
  // Where samples are missing the process stood still, and nothing is known.
  const points = taken.flatMap((sample, i) => {
    const point = { time: Date.parse(sample.time), sample };
    const previous = Date.parse(taken[i - 1]?.time);
    return point.time - previous > longestStep ? [{ time: previous + 1, sample: null }, point] : [point];
  });
  const times = points.map(({ time }) => time);
  /** @type {(label: string, figure: Figure) => import("./chart.js").Series} */
  const level = (label, figure) => ({ label, values: points.map(({ sample }) => sample?.[figure] ?? null) });
  /** @type {typeof level} */
  const rate = (label, figure) => ({
    label,
    values: level(label, figure).values.map((value, i, all) => {
      const previous = all[i - 1] ?? null;
      return value === null || previous === null ? null : ((value - previous) * 1000) / (times[i] - times[i - 1]);
    }),
  });
  return h(
    "div",
    { class: "charts" },
    chart("Transactions per second", count, times, [rate("all databases", "transactions")]),
    chart("Backends", count, times, [
      level("active", "active_backends"),
      level("idle", "idle_backends"),
      level("waiting clients", "waiting"),
    ]),
    chart("Jobs", count, times, [level("ready", "ready"), level("in progress", "in_progress"), level("failed", "failed")]),
    chart("Notifications per second", count, times, [rate("delivered", "delivered"), rate("received", "received")]),
    chart("Queued for listeners", bytes, times, [level("for all", "queued_bytes"), level("for the slowest", "max_lag_bytes")]),
    relays.length > 0
      ? chart("Relay lag", duration, times, [level("the slowest relay", "relay_lag_seconds")])
      : chart("Clients", count, times, [level("connected", "clients"), level("listening", "listeners"), level("pinned", "pinned")]),
  );
}

/** @type {(overview: Overview) => HTMLElement} */
function figures({ now, notify_queue_usage, attention }) {
  const cannotCount = attention.some(({ kind }) => kind === "postgres" || kind === "jobs");
  const shown = {
    Clients: count(now.clients),
    Listeners: count(now.listeners),
    Backends: count(now.active_backends + now.idle_backends),
    "Jobs ready": now.ready === null && !cannotCount ? "no queues" : orUnknown(now.ready, count),
    "Losses since start": count(now.losses),
    "NOTIFY queue": orUnknown(notify_queue_usage, (usage) => `${count(usage * 100)}%`),
  };
  return h(
    "dl",
    { class: "figures" },
    Object.entries(shown).map(([label, value]) => h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value))),
  );
}

/** @type {(overview: Overview) => import("./dom.js").Child[]} */
function lists({ pools, pool_count, relays }) {
  return [
    h("h2", { class: "section" }, "Pools"),
    pools.length === 0
      ? h("p", { class: "faint" }, "No pool is open. One opens when a client connects.")
      : table("Pools", pools, (pool) => `${pool.database} ${pool.user}`, [
          ["Database", (pool) => [pool.database, pool.paused && badge("paused")], "title"],
          ["Role", (pool) => pool.user],
          ["Mode", (pool) => pool.mode],
          ["Clients", (pool) => count(pool.clients), "number"],
          ["Waiting", (pool) => count(pool.waiting), "number"],
          ["Active", (pool) => count(pool.active_backends), "number"],
          ["Idle", (pool) => count(pool.idle_backends), "number"],
          ["Size", (pool) => count(pool.size), "number"],
        ]),
    pool_count > pools.length &&
      h("p", { class: "faint" }, `SHOW POOLS in the admin console has ${count(pool_count - pools.length)} more.`),
    relays.length > 0 && h("h2", { class: "section" }, "Relays"),
    relays.length > 0 &&
      table("Relays", relays, (relay) => `${relay.database} ${relay.name}`, [
        ["Relay", (relay) => relay.name, "title"],
        ["Table", (relay) => relay.table],
        ["To", (relay) => relay.destination],
        ["State", (relay) => badge(relay.state)],
        ["Relayed", (relay) => count(relay.relayed), "number"],
        ["Set aside", (relay) => link(address(["set-aside", relay.database], { relay: relay.name }), count(relay.set_aside)), "number"],
        ["Lag", (relay) => orUnknown(relay.lag_ns, (lag) => duration(lag / 1e9)), "number"],
      ]),
  ];
}

/** @type {(counts: Record<string, number>) => string} */
const breakdown = (counts) =>
  Object.entries(counts)
    .flatMap(([cause, n]) => (n > 0 ? [`${count(n)} (${cause})`] : []))
    .join(", ") || "0";

/** @type {(streams: Streams) => HTMLElement[]} */
const streamCounts = (streams) => [
  h("h2", { class: "section" }, "Browser streams"),
  table("Browser streams", [streams], () => "all", [
    ["Open", ({ open }) => link(address(["channels", "listeners"], { kind: "stream" }), count(open))],
    ["Resumed since start", ({ resumes }) => count(resumes)],
    ["Reset", ({ resets }) => breakdown(resets)],
    ["Refused", ({ refusals }) => breakdown(refusals)],
  ]),
];

/** @type {import("./route.js").View} */
export async function overviewView() {
  /** @type {Overview} */
  const overview = await get("overview");
  return () => [
    heading(
      "Overview",
      h("span", { class: "faint" }, `${overview.version}, in front of ${overview.upstream}`),
      link(`${root}metrics`, "Metrics"),
    ),
    attention(overview),
    figures(overview),
    charts(overview),
    ...lists(overview),
    ...(overview.standbys ? standbyTables(overview.standbys) : []),
    ...(overview.streams ? streamCounts(overview.streams) : []),
  ];
}
