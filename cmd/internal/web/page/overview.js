import { get } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { bytes, count, duration } from "./format.js";
import { badge, heading, link, table } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {"clients"|"waiting"|"pinned"|"listeners"|"active_backends"|"idle_backends"|"queued_bytes"|"max_lag_bytes"|
 *   "relay_lag_seconds"|"ready"|"in_progress"|"failed"|"transactions"|"received"|"delivered"|"losses"} Figure
 * @typedef {Record<Figure, number> & {time: string}} Sample
 * @typedef {{kind: string, severity: string, message: string, hint: string, database?: string, queue?: string}} Concern
 * @typedef {{database: string, user: string, mode: string, paused: boolean, size: number, clients: number, waiting: number,
 *   active_backends: number, idle_backends: number}} Pool
 * @typedef {{name: string, database: string, table: string, destination: string, state: string, relayed: number,
 *   set_aside: number, lag_ns: number}} Relay
 * @typedef {{version: string, upstream: string, attention: Concern[], now: Sample, history: Sample[], notify_queue_usage: number,
 *   pools: Pool[], pool_count: number, relays: Relay[]}} Overview
 */

/** @type {Record<string, (concern: Concern) => HTMLElement>} */
const remedies = {
  failed_jobs: ({ database, queue }) => link(address(["jobs", database], { queue, status: "failed" }), "Show failed jobs"),
  paused_queue: ({ database }) => link(address(["queues", database]), "Show queues"),
  slow_queue: ({ database }) => link(address(["queues", database]), "Show queues"),
  waiting_clients: () => link(address(["clients"], { only: "waiting" }), "Show waiting clients"),
  pinned_clients: () => link(address(["clients"], { only: "pinned" }), "Show pinned clients"),
  losses: () => link(address(["clients"], { only: "lagging" }), "Show lagging clients"),
  set_aside: ({ database }) => link(address(["set-aside", database]), "Show rows"),
};

/** @type {(concerns: Concern[]) => HTMLElement} */
function attention(concerns) {
  const items = concerns.map((concern) =>
    h(
      "li",
      { class: concern.severity, "data-key": `${concern.kind} ${concern.database} ${concern.queue}` },
      h("div", {}, h("strong", {}, concern.message), h("span", { class: "faint" }, concern.hint)),
      remedies[concern.kind]?.(concern),
    ),
  );
  return h(
    "ul",
    { class: "card attention", "aria-label": "Needs attention" },
    items.length > 0 ? items : h("li", { class: "fine" }, "Nothing needs attention."),
  );
}

/** @type {(overview: Overview) => HTMLElement} */
function charts({ history, now, relays }) {
  // A rate over less than a second would be mostly noise.
  const samples = [...history.filter(({ time }) => Date.parse(now.time) - Date.parse(time) >= 1000), now];
  const times = samples.map(({ time }) => Date.parse(time));
  /** @type {(label: string, figure: Figure) => import("./chart.js").Series} */
  const level = (label, figure) => ({ label, values: samples.map((sample) => sample[figure]) });
  /** @type {typeof level} a counter falls when a database's pools go away */
  const rate = (label, figure) => ({
    label,
    values: samples.map((sample, i) =>
      i === 0 ? 0 : (Math.max(0, sample[figure] - samples[i - 1][figure]) * 1000) / (times[i] - times[i - 1]),
    ),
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
function figures({ now, notify_queue_usage }) {
  const shown = {
    Clients: count(now.clients),
    Listeners: count(now.listeners),
    Backends: count(now.active_backends + now.idle_backends),
    "Jobs ready": count(now.ready),
    "Losses since start": count(now.losses),
    "NOTIFY queue": `${count(notify_queue_usage * 100)}%`,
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
        ["Lag", (relay) => duration(relay.lag_ns / 1e9), "number"],
      ]),
  ];
}

/** @type {import("./route.js").View} */
export async function overviewView() {
  /** @type {Overview} */
  const overview = await get("overview");
  return () => [
    heading("Overview", h("span", { class: "faint" }, `${overview.version}, in front of ${overview.upstream}`), link("metrics", "Metrics")),
    attention(overview.attention),
    figures(overview),
    charts(overview),
    ...lists(overview),
  ];
}
