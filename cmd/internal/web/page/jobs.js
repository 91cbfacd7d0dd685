import { get, inDatabase, post } from "./api.js";
import { h } from "./dom.js";
import { count, counted, statusName } from "./format.js";
import { act, ask, badge, button, field, filterForm, heading, link, notice, pager, table, tabs, toast, when } from "./parts.js";
import { getQueues, noJobsYet, statuses } from "./queues.js";
import { address } from "./route.js";

/**
 * @typedef {{id: number, queue: string, kind: string, key: string|null, status: string, attempt: number, max_attempts: number,
 *   priority: number, created_at: string, run_at: string, started_at: string|null, finished_at: string|null}} Job
 * @typedef {Job & {args_preview: string, last_error: string|null}} ListedJob
 * @typedef {{queue?: string, status?: string, kind?: string, key?: string}} Filter
 * @typedef {{name: string, verb: string, done: string, statuses: string[], effect: string}} Action
 */

/** @type {Action[]} */
export const actions = [
  {
    name: "retry",
    verb: "Retry",
    done: "Retried",
    statuses: ["failed", "cancelled", "pending"],
    effect: "A failed or cancelled job gets a new set of attempts, and a pending one stops waiting for its time.",
  },
  {
    name: "cancel",
    verb: "Cancel",
    done: "Cancelled",
    statuses: ["pending", "in_progress"],
    effect: "Jobs that wait for a cancelled job are cancelled too. A cancelled job can be retried.",
  },
  {
    name: "delete",
    verb: "Delete",
    done: "Deleted",
    statuses: ["pending", "failed", "cancelled", "completed"],
    effect: "This cannot be undone. Jobs that still wait for a deleted job are cancelled.",
  },
];

/** @type {(database: string, filter: Filter, action: Action) => Promise<string|undefined>} */
async function changeAll(database, filter, action) {
  /** @type {{count: number, before: number}} */
  const { count: total, before } = await get(inDatabase(database, "jobs", "count"), filter);
  if (total === 0) return "No job matches any more.";
  const scope = Object.entries(filter).flatMap(([name, value]) =>
    value ? [`${name} ${name === "status" ? statusName(value) : value}`] : [],
  );
  const spared = statuses.filter((status) => !filter.status && !action.statuses.includes(status)).map(statusName);
  const confirmed = await ask(
    `${action.verb} ${counted(total, "job")}?`,
    `${action.verb} ${counted(total, "job")}`,
    h("p", {}, h("strong", {}, `All in ${database}${scope.length > 0 ? ` with ${scope.join(", ")}` : ""}.`)),
    h("p", {}, action.effect, spared.length > 0 && ` Jobs that are ${spared.join(" or ")} are left as they are.`),
  );
  if (!confirmed) return;

  let [changed, skipped, stopped] = [0, 0, false];
  const stop = () => {
    stopped = true;
  };
  /** @type {import("./api.js").Query|undefined} with before, jobs that came after the count are not touched */
  let query = { ...filter, before };
  while (query && !stopped) {
    toast(`${action.done} ${count(changed)} of ${count(total)} so far. Keep this page open.`, true, button("Stop", stop));
    /** @type {{changed: number, skipped: number, next?: string}} */
    const progress = await post(inDatabase(database, "jobs", action.name), query);
    changed += progress.changed;
    skipped += progress.skipped;
    query = progress.next ? Object.fromEntries(new URLSearchParams(progress.next)) : undefined;
  }
  const left = skipped > 0 ? ` Left ${count(skipped)} that were locked or in another state.` : "";
  return `${action.done} ${counted(changed, "job")}${query ? ", then stopped" : ""}.${left}`;
}

/** @type {(job: Job) => import("./dom.js").Child[]} */
function lastEvent({ status, run_at, started_at, finished_at }) {
  if (status === "pending") return ["due ", when(run_at)];
  return status === "in_progress" ? ["started ", when(started_at ?? run_at)] : ["ended ", when(finished_at)];
}

/** @type {import("./route.js").View} */
export async function jobsView(route) {
  const { database } = route;
  const { queue, status, kind, key, before } = route.query;
  const filter = { queue, status, kind, key };
  /** @type {[{jobs: ListedJob[], next_before: number|null}, import("./queues.js").Queue[]]} */
  const [{ jobs, next_before }, queues] = await Promise.all([
    get(inDatabase(database, "jobs"), { ...filter, before }),
    getQueues(database),
  ]);
  /** @type {(change: Filter) => string} */
  const narrowed = (change) => address(["jobs", database], { ...filter, ...change });
  /** @type {(of: import("./queues.js").Status[]) => import("./dom.js").Child} the counts know nothing of kinds and keys */
  const total = (of) =>
    !kind &&
    !key &&
    h("b", {}, count(queues.flatMap((q) => (!queue || q.queue === queue ? of.map((s) => q[s]) : [])).reduce((a, b) => a + b, 0)));
  const offered = actions.filter((action) => jobs.length > 0 && (!status || action.statuses.includes(status)));

  return () => [
    heading(
      "Jobs",
      ...offered.map((action) =>
        button(`${action.verb} all…`, () => act(() => changeAll(database, filter, action)), { "data-key": action.name }),
      ),
    ),
    tabs(
      "Status",
      [undefined, ...statuses].map((s) => [
        [statusName(s ?? "all"), total(s ? [s] : statuses)],
        narrowed({ status: s }),
        s === (status || undefined),
      ]),
    ),
    filterForm(
      route,
      field("Queue", "queue", queue, { list: "queue-names" }),
      field("Kind", "kind", kind),
      field("Key", "key", key),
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
          ["Status", (job) => badge(job.status)],
          ["Queue", (job) => link(narrowed({ queue: job.queue }), job.queue)],
          ["Key", (job) => job.key && link(narrowed({ key: job.key }), job.key), "short"],
          [
            "Arguments, last error",
            (job) => [
              h("div", { class: "clip mono" }, job.args_preview),
              job.last_error && h("div", { class: "clip bad" }, job.last_error),
            ],
            "wide",
          ],
          ["Attempt", (job) => `${job.attempt} of ${job.max_attempts}`, "number"],
          ["When", lastEvent, "number"],
        ]),
    pager(route, next_before),
  ];
}
