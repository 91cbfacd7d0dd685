import { get } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, counted } from "./format.js";
import { postgresIsAway } from "./health.js";
import { code, field, filterForm, heading, link, notice, summary, table, tabs, when } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {{database: string, name: string, listeners: number, notifications: number, per_second: number, queued_bytes: number}} Channel
 * @typedef {{kind: string, id: number, name: string, addr: string, database: string}} Peer
 * @typedef {Peer & {channels: number, lag_bytes: number, behind_on: string}} Listener
 * @typedef {Peer & {time: string, reason: string, channel: string, notifications: number, listeners: number}} Loss
 */

/** @type {Record<string, string>} */
const kinds = { client: "Postgres client", stream: "Browser stream", grpc: "gRPC call", gateway: "Gateway" };

/** @type {Record<string, string>} */
const reasons = {
  queue_overflow: "It fell behind by max_client_lag",
  total_overflow: "All together fell behind by max_total_lag",
  listener_lost: "The connection to Postgres ended",
  hub_lost: "The connection to the hub ended",
};

/** @type {(database: string, channel: string, text?: string) => HTMLElement} */
export const listenersLink = (database, channel, text = channel) => link(address(["channels", "listeners"], { database, channel }), text);

/** @type {(peer: Peer) => Child[]} */
const who = ({ kind, id, name, addr }) => [
  kind === "client" ? link(address(["clients"], { search: id }), name || "unnamed") : name || kinds[kind],
  h("div", { class: "faint" }, addr),
];

/** @type {() => HTMLElement} */
const nobodyListens = () =>
  postgresIsAway()
    ? notice("Postgres cannot be reached", "No notification arrives, and no client can listen, until it is back.")
    : notice("Nobody listens", "A channel appears when a client runs ", code("LISTEN"), " through pgherald.");

/** @type {(current: string) => HTMLElement} */
const parts = (current) =>
  tabs("What to list", [
    [["channels"], address(["channels"]), current === "channels"],
    [["listeners"], address(["channels", "listeners"]), current === "listeners"],
    [["streams"], address(["channels", "listeners"], { kind: "stream" }), current === "streams"],
    [["recent losses"], address(["channels", "losses"]), current === "losses"],
  ]);

/** @type {import("./route.js").View} */
async function channelList({ query: { search } }) {
  /** @type {{channels: Channel[], total: number}} */
  const { channels, total } = await get("channels", { search });
  const none = () => (search ? notice("No channel matches", "Clear the search.") : nobodyListens());
  return () => [
    heading("Channels", summary(channels.length, total, "channel")),
    parts("channels"),
    filterForm(field("Channel or database", "search", search, { type: "search" })),
    channels.length === 0
      ? none()
      : table("Channels", channels, ({ database, name }) => JSON.stringify([database, name]), [
          ["Channel", ({ database, name }) => listenersLink(database, name), "title"],
          ["Database", (channel) => channel.database],
          ["Listeners", (channel) => count(channel.listeners), "number"],
          ["Notifications", (channel) => count(channel.notifications), "number"],
          ["Per second", (channel) => count(Math.round(channel.per_second)), "number"],
          ["Queued", (channel) => bytes(channel.queued_bytes), "number"],
        ]),
  ];
}

/** @type {import("./route.js").View} */
async function listenerList({ query: { database, channel, kind } }) {
  /** @type {{listeners: Listener[], total: number}} */
  const { listeners, total } = await get("listeners", { database, channel, kind });
  const noun = kind === "stream" ? "stream" : "listener";
  const none = () =>
    noun === "stream" && !postgresIsAway()
      ? notice("No stream is open", "Browsers connect to the port ", code("events_listen"), ".")
      : nobodyListens();
  return () => [
    heading(channel ? `Listeners of ${channel}` : "Channels", summary(listeners.length, total, noun)),
    parts(`${noun}s`),
    listeners.length === 0
      ? none()
      : table("Listeners", listeners, ({ id, name, addr, database }) => JSON.stringify([id, name, addr, database]), [
          ["Listener", who, "title"],
          ["Kind", (listener) => kinds[listener.kind]],
          ["Database", (listener) => listener.database],
          ["Channels", (listener) => count(listener.channels), "number"],
          ["Lag", (listener) => bytes(listener.lag_bytes), "number"],
          ["Most of it on", ({ database, behind_on }) => behind_on && listenersLink(database, behind_on)],
        ]),
  ];
}

/** @type {import("./route.js").View} */
async function lossList() {
  /** @type {{losses: Loss[]}} */
  const { losses } = await get("losses");
  return () => [
    heading("Channels", h("span", { class: "faint" }, "The last 100 losses")),
    parts("losses"),
    losses.length === 0
      ? notice("No notification was lost", "That is since this process started.")
      : table("Recent losses", losses, ({ time, addr }) => time + addr, [
          ["Listener", (loss) => (loss.channel ? who(loss) : counted(loss.listeners, "listener")), "title"],
          ["Database", (loss) => loss.database],
          ["Channel", ({ database, channel }) => (channel ? listenersLink(database, channel) : "all")],
          ["Reason", ({ reason }) => reasons[reason] ?? reason, "wide"],
          ["Lost", (loss) => (loss.channel ? count(loss.notifications) : "unknown"), "number"],
          ["When", (loss) => when(loss.time), "number"],
        ]),
  ];
}

/** @type {import("./route.js").View} */
export function channelsView(route) {
  const list = route.database; // this view has no database, and names its list in that place
  if (list === "listeners") return listenerList(route);
  return list === "losses" ? lossList(route) : channelList(route);
}
