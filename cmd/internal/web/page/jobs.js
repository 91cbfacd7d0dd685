import { get, inDatabase } from "./api.js";
import { actions, changeAll } from "./changes.js";
import { h } from "./dom.js";
import { count, statusName } from "./format.js";
import { act, badge, button, field, filterForm, heading, link, notice, pager, table, tabs, when } from "./parts.js";
import { getQueues, holds, noJobsYet, statuses } from "./queues.js";
import { address, currentRoute } from "./route.js";

/**
 * @typedef {{id: number, queue: string, kind: string, key: string|null, tenant: string|null, status: string, blocked: boolean,
 *   awaited_signal: string|null, attempt: number, attempts_left: number, priority: number, created_at: string, run_at: string,
 *   started_at: string|null, finished_at: string|null}} Job
 * @typedef {import("./dom.js").Child} Child
 * @typedef {Job & {args_preview: string, last_error: string|null}} ListedJob
 * @typedef {{queue?: string, status?: string, kind?: string, key?: string, tenant?: string}} Filter
 */

/** @type {(route: import("./route.js").Route) => Filter} */
const filterOf = ({ query: { queue, status, kind, key, tenant } }) => ({ queue, status, kind, key, tenant });

/** @type {(job: Job) => HTMLElement} */
export function statusBadge({ status, blocked, awaited_signal }) {
  if (blocked) return badge("blocked");
  return badge(awaited_signal === null ? status : "suspended");
}

/** @type {(job: Job) => string} a retried job has more attempts than max_attempts */
export const attemptsOf = ({ attempt, attempts_left, finished_at }) =>
  finished_at ? `${count(attempt)} made` : `${count(attempt)} made, ${count(attempts_left)} left`;

/** @type {(database: string) => HTMLElement} */
function idSearch(database) {
  /** @type {(event: SubmitEvent) => void} */
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = new FormData(/** @type {HTMLFormElement} */ (event.target)).get("id");
    location.hash = address(["jobs", database, String(typed).replace(/\D/g, "")]);
  };
  const attributes = {
    name: "id",
    "aria-label": "Job id",
    placeholder: "Job id",
    required: true,
    pattern: "\\s*#?\\d+\\s*",
    autocomplete: "off",
  };
  return h("form", { class: "find", onsubmit }, h("input", attributes), h("button", {}, "Open"));
}

/** @type {(job: Job) => Child[]} */
function lastEvent({ status, run_at, started_at, finished_at, awaited_signal }) {
  if (awaited_signal !== null) return ["awaits a signal"];
  if (status === "pending") return ["due ", when(run_at)];
  return status === "in_progress" ? ["started ", when(started_at ?? run_at)] : ["ended ", when(finished_at)];
}

/** @type {import("./route.js").View} */
export async function jobsView(route) {
  const { database } = route;
  const { queue, status, kind, key, tenant, before } = route.query;
  const filter = filterOf(route);
  /** @type {[{jobs: ListedJob[], next_before: number|null}, import("./queues.js").Queue[]]} */
  const [{ jobs, next_before }, queues] = await Promise.all([
    get(inDatabase(database, "jobs"), { ...filter, before }),
    getQueues(database),
  ]);
  /** @type {(change: Filter) => string} */
  const narrowed = (change) => address(["jobs", database], { ...filter, ...change });
  /** @type {(of: (import("./queues.js").Status|import("./queues.js").Hold)[]) => Child} counts are by queue only */
  const total = (of) =>
    !kind &&
    !key &&
    !tenant &&
    h("b", {}, count(queues.flatMap((q) => (!queue || q.queue === queue ? of.map((s) => q[s]) : [])).reduce((a, b) => a + b, 0)));
  const offered = actions.filter((action) => jobs.length > 0 && (!status || action.statuses.includes(status)));

  return () => [
    heading(
      "Jobs",
      idSearch(database),
      ...offered.map((action) =>
        button(`${action.verb} all…`, () => act(() => changeAll(database, filterOf(currentRoute()), action)), { "data-key": action.name }),
      ),
    ),
    tabs(
      "Status",
      [undefined, ...statuses, ...holds].map((s) => [
        [statusName(s ?? "all"), total(s ? [s] : statuses)],
        narrowed({ status: s }),
        s === (status || undefined),
      ]),
    ),
    filterForm(
      field("Queue", "queue", queue, { list: "queue-names" }),
      field("Kind", "kind", kind),
      field("Key", "key", key),
      field("Tenant", "tenant", tenant),
      h(
        "datalist",
        { id: "queue-names" },
        queues.map((q) => h("option", { value: q.queue })),
      ),
    ),
    jobs.length === 0
      ? Object.values(route.query).some(Boolean)
        ? notice(
            "No job matches",
            "Filters match whole values, and finished jobs are pruned in time. ",
            link(address(["jobs", database]), "Show all jobs"),
          )
        : noJobsYet()
      : table("Jobs", jobs, (job) => job.id, [
          ["Job", (job) => link(address(["jobs", database, job.id]), h("span", { class: "faint" }, `#${job.id} `), job.kind), "title"],
          ["Status", statusBadge],
          ["Queue", (job) => link(narrowed({ queue: job.queue }), job.queue)],
          ["Key", (job) => job.key && link(narrowed({ key: job.key }), job.key), "short"],
          ["Tenant", (job) => job.tenant && link(narrowed({ tenant: job.tenant }), job.tenant), "short"],
          [
            "Arguments, last error",
            (job) => [
              h("div", { class: "clip mono" }, job.args_preview),
              job.last_error && h("div", { class: "clip bad" }, job.last_error),
            ],
            "wide",
          ],
          ["Attempts", attemptsOf, "number"],
          ["When", lastEvent, "number"],
        ]),
    pager(route, next_before),
  ];
}
