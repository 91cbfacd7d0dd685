import { get, post } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, duration, statusName } from "./format.js";
import { isAdmin, postgresIsAway } from "./health.js";
import { act, ask, badge, button, field, filterForm, heading, notice, summary, table, tabs, when } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {{id: number, database: string, user: string, application_name: string, addr: string, connected_at: string, state: string,
 *   state_seconds: number, backend_pid: number, pinned: string, channels: number, lag_bytes: number, queries: number,
 *   notifies: number}} Client
 */

const groups = ["", "waiting", "active", "idle_in_transaction", "pinned", "lagging"];

/** @type {(client: Client) => string} */
const nameOf = (client) => client.application_name || "unnamed";

/** @type {(state: string, pinned?: string) => string} pgherald does not look into an unpooled connection */
const stateName = (state, pinned) => (state === "active" && pinned !== "unpooled" ? "running" : state);

/** @type {(client: Client) => Promise<string|undefined>} */
async function cancelQuery(client) {
  const effect = "The query fails with an error. The client stays connected.";
  if (!(await ask(`Cancel the query of ${nameOf(client)}, id ${client.id}?`, "Cancel the query", h("p", {}, effect)))) return;
  await post(`clients/${client.id}/cancel`, { queries: client.queries });
  return `Sent a cancel request for the query of ${nameOf(client)}.`;
}

/** @type {(client: Client) => Promise<string|undefined>} */
async function close(client) {
  const effect = "It is disconnected, and its transaction is rolled back.";
  if (!(await ask(`Close ${nameOf(client)}, id ${client.id}?`, "Close the client", h("p", {}, effect)))) return;
  await post(`clients/${client.id}/close`);
  return `Closed ${nameOf(client)}.`;
}

/** @type {(client: Client) => import("./dom.js").Child[]} */
const tools = (client) => [
  ["active", "waiting"].includes(client.state) &&
    button("Cancel", () => act(() => cancelQuery(client)), { "data-key": "cancel", "aria-label": `Cancel the query of ${nameOf(client)}` }),
  button("Close", () => act(() => close(client)), { "data-key": "close", "aria-label": `Close ${nameOf(client)}` }),
];

/** @type {(filtered: boolean) => HTMLElement} */
function noClients(filtered) {
  if (filtered) return notice("No client matches", "Choose All, or clear the search.");
  if (postgresIsAway()) return notice("Postgres cannot be reached", "No client is connected, and none can work until it is back.");
  return notice("No client is connected", "Point an application, or psql, at pgherald's port.");
}

/** @type {import("./route.js").View} */
export async function clientsView(route) {
  const { only = "", search } = route.query;
  /** @type {{clients: Client[], total: number, states: Record<string, number>}} */
  const { clients, total, states } = await get("clients", { only, search });
  const byState = Object.entries(states).map(([state, n]) => `${count(n)} ${statusName(stateName(state))}`);
  return () => [
    heading("Clients", summary(clients.length, total, "client", byState.join(", "))),
    tabs(
      "Which clients",
      groups.map((group) => [[statusName(group || "all")], address(["clients"], { only: group, search }), group === only]),
    ),
    filterForm(field("Application, id, database, role or address", "search", search, { type: "search" })),
    clients.length === 0
      ? noClients(Boolean(only || search))
      : table("Clients", clients, (client) => client.id, [
          ["Application", (client) => [nameOf(client), h("div", { class: "faint" }, client.addr)], "title"],
          ["Id", (client) => [client.id, client.backend_pid > 0 && h("div", { class: "faint" }, `backend ${client.backend_pid}`)]],
          ["Database", (client) => [client.database, h("div", { class: "faint" }, `as ${client.user}`)]],
          [
            "State",
            (client) => [
              badge(stateName(client.state, client.pinned)),
              client.state_seconds > 0 && h("div", { class: "faint" }, `for ${duration(client.state_seconds)}`),
            ],
          ],
          ["Pinned by", (client) => client.pinned],
          ["Queries", (client) => count(client.queries), "number"],
          ["NOTIFYs", (client) => count(client.notifies), "number"],
          ["Channels", (client) => count(client.channels), "number"],
          ["Lag", (client) => client.lag_bytes > 0 && bytes(client.lag_bytes), "number"],
          ["Connected", (client) => when(client.connected_at), "number"],
          [isAdmin() ? "Actions" : "", (client) => isAdmin() && tools(client), "actions"],
        ]),
  ];
}
