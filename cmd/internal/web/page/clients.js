import { get } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, counted, duration } from "./format.js";
import { badge, code, field, filterForm, heading, notice, table, tabs, when } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {{pid: number, database: string, user: string, application_name: string, addr: string, connected_at: string, state: string,
 *   wait_seconds: number, backend_pid: number, pinned: string, channels: number, lag_bytes: number, queries: number, notifies: number}} Client
 * @typedef {{database: string, name: string, listeners: number, notifications: number, per_second: number, queued_bytes: number}} Channel
 */

/** @type {(shown: number, total: number, noun: string) => HTMLElement} */
const summary = (shown, total, noun) =>
  h(
    "span",
    { class: "faint" },
    shown < total ? `The first ${count(shown)} of ${counted(total, noun)}; search to find others` : counted(total, noun),
  );

/** @type {import("./route.js").View} */
export async function clientsView(route) {
  const { only = "", search } = route.query;
  /** @type {{clients: Client[], total: number}} */
  const { clients, total } = await get("clients", { only, search });
  return () => [
    heading("Clients", summary(clients.length, total, "client")),
    tabs(
      "Which clients",
      ["", "waiting", "active", "pinned", "lagging"].map((group) => [
        [group || "all"],
        address(["clients"], { only: group, search }),
        group === only,
      ]),
    ),
    filterForm(route, field("Database, role, application or address", "search", search, { type: "search" })),
    clients.length === 0
      ? only || search
        ? notice("No client matches", "Choose All, or clear the search.")
        : notice("No client is connected", "Point an application, or psql, at pgherald's port.")
      : table("Clients", clients, (client) => client.pid, [
          ["Application", (client) => [client.application_name || "unnamed", h("div", { class: "faint" }, client.addr)], "title"],
          ["Database", (client) => client.database],
          ["Role", (client) => client.user],
          ["State", (client) => [badge(client.state), client.wait_seconds > 0 && ` ${duration(client.wait_seconds)}`]],
          ["Pinned by", (client) => client.pinned],
          ["Backend", (client) => client.backend_pid, "number"],
          ["Queries", (client) => count(client.queries), "number"],
          ["NOTIFYs", (client) => count(client.notifies), "number"],
          ["Channels", (client) => count(client.channels), "number"],
          ["Lag", (client) => client.lag_bytes > 0 && bytes(client.lag_bytes), "number"],
          ["Connected", (client) => when(client.connected_at), "number"],
        ]),
  ];
}

/** @type {(channel: Channel) => string} */
const channelKey = ({ database, name }) => JSON.stringify([database, name]);

/** @type {import("./route.js").View} */
export async function channelsView(route) {
  const { search } = route.query;
  /** @type {{channels: Channel[], total: number}} */
  const { channels, total } = await get("channels", { search });
  return () => [
    heading("Channels", summary(channels.length, total, "channel")),
    filterForm(route, field("Channel or database", "search", search, { type: "search" })),
    channels.length === 0
      ? search
        ? notice("No channel matches", "Clear the search.")
        : notice("Nobody listens", "A channel appears when a client runs ", code("LISTEN"), " through pgherald.")
      : table("Channels", channels, channelKey, [
          ["Channel", (channel) => channel.name, "title"],
          ["Database", (channel) => channel.database],
          ["Listeners", (channel) => count(channel.listeners), "number"],
          ["Notifications", (channel) => count(channel.notifications), "number"],
          ["Per second", (channel) => count(Math.round(channel.per_second)), "number"],
          ["Queued", (channel) => bytes(channel.queued_bytes), "number"],
        ]),
  ];
}
