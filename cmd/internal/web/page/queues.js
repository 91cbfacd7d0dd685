import { get, inDatabase, post } from "./api.js";
import { h } from "./dom.js";
import { count, duration, period, sentence, statusName } from "./format.js";
import { isAdmin } from "./health.js";
import { act, ask, badge, button, code, field, heading, link, notice, table } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {"pending"|"in_progress"|"failed"|"completed"|"cancelled"} Status
 * @typedef {"blocked"|"suspended"} Hold a part of pending
 * @typedef {{max_running: number|null, rate: number|null, per_seconds: number|null}} Limits
 * @typedef {Record<Status|Hold, number> & Limits & {queue: string, paused: boolean, ready: number, oldest_ready_seconds: number,
 *   limits_tenants: boolean, seen: string}} Queue
 */

/** @type {Status[]} */
export const statuses = ["pending", "in_progress", "failed", "completed", "cancelled"];

/** @type {Hold[]} */
export const holds = ["blocked", "suspended"];

/** @type {(database: string) => Promise<Queue[]>} */
export const getQueues = async (database) => (await get(inDatabase(database, "queues"))).queues;

/** @type {(limits: Limits) => string} */
export const limitsOf = ({ max_running, rate, per_seconds }) =>
  [max_running && `${count(max_running)} at once`, rate && `${count(rate)} per ${period(per_seconds ?? 1)}`].filter(Boolean).join(", ");

/** @type {() => HTMLElement} */
export const noJobsYet = () => notice("No jobs yet", "Add one with ", code("SELECT pgherald.enqueue('mail', 'welcome');"));

/** @type {(database: string, queue: Queue) => Promise<string|undefined>} */
async function editLimits(database, { queue, max_running, rate, per_seconds, seen }) {
  const limits = await ask(
    `Limits of ${queue}`,
    "Save",
    h("p", {}, "They hold across all workers. An empty field is no limit."),
    field("Most jobs running at once", "max_running", max_running, { type: "number", min: 1 }),
    field("Most starts in a period", "rate", rate, { type: "number", min: 1 }),
    field("The period, in seconds", "per_seconds", per_seconds ?? 1, { type: "number", min: 0.001, step: "any" }),
  );
  if (!limits) return;
  await post(inDatabase(database, "queues", queue, "limit"), { ...limits, seen });
  return `Saved the limits of ${queue}.`;
}

/** @type {(database: string, queue: Queue) => HTMLElement[]} */
function tools(database, queue) {
  const [verb, action, done] = queue.paused ? ["Resume", "resume", "Resumed"] : ["Pause", "pause", "Paused"];
  const toggle = async () => {
    await post(inDatabase(database, "queues", queue.queue, action));
    return `${done} ${queue.queue}.`;
  };
  return [
    h("a", { href: address(["queues", database, queue.queue]), "aria-label": `Tenants of ${queue.queue}` }, "Tenants"),
    button(verb, () => act(toggle), { "aria-label": `${verb} ${queue.queue}` }),
    button("Limits", () => act(() => editLimits(database, queue)), { "aria-label": `Limits of ${queue.queue}` }),
  ];
}

/** @type {import("./route.js").View} */
export async function queuesView({ database }) {
  const queues = await getQueues(database);
  /** @type {(queue: Queue, status: Status|Hold, text: string) => HTMLElement} */
  const jobs = ({ queue }, status, text) =>
    h("a", { href: address(["jobs", database], { queue, status }), class: ["failed", "blocked"].includes(status) && "bad" }, text);
  /** @type {(queue: Queue) => import("./dom.js").Child[]} */
  const held = (queue) => holds.map((hold) => queue[hold] > 0 && h("div", {}, jobs(queue, hold, `${count(queue[hold])} ${hold}`)));
  /** @type {import("./parts.js").Column<Queue>[]} */
  const counts = statuses.map((status) => [
    sentence(statusName(status)),
    (queue) => (queue[status] === 0 ? "0" : [jobs(queue, status, count(queue[status])), ...(status === "pending" ? held(queue) : [])]),
    "number",
  ]);
  /** @type {(queue: Queue) => import("./dom.js").Child[]} */
  const limits = (queue) => [
    limitsOf(queue) || null,
    queue.limits_tenants && h("div", {}, isAdmin() ? link(address(["queues", database, queue.queue]), "by tenant") : "by tenant"),
  ];
  return () => [
    heading("Queues", !isAdmin() && h("span", { class: "faint" }, "To pause or limit a queue, set http_admin.")),
    queues.length === 0
      ? noJobsYet()
      : table("Queues", queues, ({ queue }) => queue, [
          ["Queue", ({ queue, paused }) => [link(address(["jobs", database], { queue }), queue), paused && badge("paused")], "title"],
          ["Ready", ({ ready }) => count(ready), "number"],
          ...counts,
          ["Oldest ready", (queue) => queue.ready > 0 && duration(queue.oldest_ready_seconds), "number"],
          ["Limits", limits],
          [isAdmin() ? "Actions" : "", (queue) => isAdmin() && tools(database, queue), "actions"],
        ]),
  ];
}
