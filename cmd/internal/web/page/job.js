import { get, inDatabase, keepDigits } from "./api.js";
import { actions, changeOne } from "./changes.js";
import { h } from "./dom.js";
import { absolute, count, counted, duration } from "./format.js";
import { attemptsOf, statusBadge } from "./jobs.js";
import { act, badge, button, code, heading, link, when } from "./parts.js";
import { getQueues, limitsOf } from "./queues.js";
import { address } from "./route.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {{id: number, kind: string, status: string}} Relative
 * @typedef {Relative & {reason: "after"|"key"|"unique_key"}} Blocker
 * @typedef {{name: string, attempt: number, saved_at: string, value: string|null, truncated: boolean|null}} Step
 * @typedef {import("./jobs.js").Job & {args: unknown, result: unknown, progress: unknown, meta: unknown, worker: string|null,
 *   unique_key: string|null, after: number[]|null, errors: {attempt: number, at: string, error: string}[], seen: string,
 *   waits_for: Blocker[], waits_for_total: number, failed_blocker: number|null, waiters: Relative[], waiters_total: number,
 *   cancels: number, steps: Step[], steps_total: number}} WholeJob
 */

/** A wait without a timeout ends in 1000 years. */
const forever = 100 * 365 * 86_400_000;

const reasons = { after: "must complete first", key: "is ahead of it in its key", unique_key: "has the same unique key" };

/** @type {(title: string, ...content: (Child|Child[])[]) => HTMLElement} */
const section = (title, ...content) =>
  h("section", { class: "card", "aria-label": title, "data-key": title }, h("h2", {}, title), ...content);

/** @type {(title: string, value: unknown) => Child} */
const json = (title, value) => value !== null && section(title, h("pre", { tabindex: 0 }, JSON.stringify(value, null, 2)));

/** @type {(items: Child[][]) => HTMLElement} */
const list = (items) =>
  h(
    "ul",
    {},
    items.map((item) => h("li", {}, item)),
  );

/** @type {(shown: number, total: number, noun: string) => Child} */
const extent = (shown, total, noun) =>
  total > 1 && h("p", { class: "faint" }, `${counted(total, noun)} in all`, shown < total && `, of which ${count(shown)} are listed`, ".");

/** @type {(database: string, job: Relative) => Child[]} */
const relative = (database, { id, kind, status }) => [link(address(["jobs", database, id]), `#${id} ${kind}`), badge(status)];

/** @type {(job: WholeJob) => string|undefined} the name of the sleep that a pending job is in */
function sleepOf({ steps }) {
  const sleep = steps.findLast(({ name, value }) => name.startsWith("sleep:") && Date.parse(JSON.parse(value ?? "{}").until) > Date.now());
  return sleep?.name.slice("sleep:".length);
}

/** @type {(database: string, job: WholeJob, queue: import("./queues.js").Queue|undefined) => HTMLElement} */
function waits(database, job, queue) {
  const causes = job.waits_for.map((blocker) => [...relative(database, blocker), ` ${reasons[blocker.reason]}.`]);
  const timeLeft = Date.parse(job.run_at) - Date.now();
  const timeout = timeLeft < forever ? [". Without it, the job goes on ", when(job.run_at)] : [];
  const sleep = sleepOf(job);
  if (job.awaited_signal !== null) causes.push(["The signal ", code(job.awaited_signal), ...timeout, "."]);
  else if (timeLeft > 0 && sleep !== undefined) causes.push(["The end of its sleep ", code(sleep), ", ", when(job.run_at), "."]);
  else if (timeLeft > 0) causes.push(["Its time, ", when(job.run_at), "."]);
  if (queue?.paused) causes.push(["Its queue, which is ", link(address(["queues", database]), "paused"), "."]);
  if (causes.length === 0) {
    const limits = queue && limitsOf(queue);
    const tenants = job.tenant ? [", and its ", link(address(["queues", database, job.queue]), "tenant's"), " turn"] : [];
    causes.push([`A free worker of the queue ${job.queue}`, limits && `, within its limit of ${limits}`, ...tenants, "."]);
  }
  return section("Waits for", extent(job.waits_for.length, job.waits_for_total, "job"), list(causes));
}

/** @type {(database: string, job: WholeJob) => Child} */
const waiters = (database, { waiters, waiters_total }) =>
  waiters_total > 0 &&
  section("Jobs that wait for it", extent(waiters.length, waiters_total, "job"), list(waiters.map((waiter) => relative(database, waiter))));

/** @type {(job: WholeJob) => Child} */
function steps({ steps, steps_total }) {
  const items = steps.map(({ name, attempt, saved_at, value, truncated }) =>
    h(
      "li",
      {},
      h("strong", {}, name),
      h("span", { class: "faint" }, ` in attempt ${attempt}, `, when(saved_at)),
      value !== null && h("pre", { tabindex: 0 }, value, truncated && "…"),
    ),
  );
  return steps_total > 0 && section("Steps", extent(steps.length, steps_total, "step"), h("ol", { class: "attempts" }, items));
}

/** @type {(database: string, job: WholeJob) => HTMLElement[]} */
function tools(database, job) {
  // All that a retry does to a pending job is to end its wait for a time. A job that sleeps would only go to sleep again.
  const waitsForMore = job.awaited_signal !== null || job.failed_blocker !== null || sleepOf(job) !== undefined;
  const waitsForTime = Date.parse(job.run_at) > Date.now() && !waitsForMore;
  const offered = actions.filter(
    ({ name, statuses }) => statuses.includes(job.status) && (name !== "retry" || job.status !== "pending" || waitsForTime),
  );
  return offered.map((action) => button(`${action.verb}…`, () => act(() => changeOne(database, job, action)), { "data-key": action.name }));
}

/** @type {(database: string, job: WholeJob) => Child} */
const blockage = (database, { failed_blocker }) =>
  failed_blocker !== null &&
  h(
    "p",
    { class: "card bad" },
    "This job cannot start until a failed job is retried: ",
    link(address(["jobs", database, failed_blocker]), `go to job ${failed_blocker}`),
    ".",
  );

/** @type {(job: WholeJob) => HTMLElement} */
function attempts({ errors, status, attempt, started_at, finished_at }) {
  const items = errors
    .toReversed()
    .map(({ attempt, at, error }) =>
      h(
        "li",
        {},
        h("strong", {}, attempt > 0 ? `Attempt ${attempt}` : "Before any attempt"),
        " ",
        when(at),
        h("pre", { class: "bad", tabindex: 0 }, error),
      ),
    );
  if (status === "in_progress" || status === "completed") {
    items.unshift(h("li", {}, h("strong", {}, `Attempt ${attempt}`), " ", when(finished_at ?? started_at), badge(status)));
  }
  return section(
    "Attempts",
    items.length > 0 ? h("ol", { class: "attempts" }, items) : h("p", { class: "faint" }, "None has failed or completed."),
  );
}

/** @type {(database: string, job: WholeJob) => HTMLElement} */
function facts(database, job) {
  /** @type {(time: string|null) => Child} */
  const moment = (time) => time && h("span", {}, when(time), h("div", { class: "faint" }, absolute(time)));
  const { queue, kind, key, tenant, started_at, finished_at, after } = job;
  /** @type {Record<string, Child>} */
  const shown = {
    Status: statusBadge(job),
    Queue: link(address(["jobs", database], { queue }), queue),
    Kind: link(address(["jobs", database], { kind }), kind),
    Key: key && link(address(["jobs", database], { queue, key }), key),
    Tenant: tenant && link(address(["jobs", database], { queue, tenant }), tenant),
    "Unique key": job.unique_key,
    After:
      after &&
      h(
        "span",
        {},
        after.slice(0, 20).flatMap((id) => [link(address(["jobs", database, id]), `#${id}`), " "]),
        after.length > 20 && `and ${after.length - 20} more`,
      ),
    Priority: String(job.priority),
    Attempts: attemptsOf(job),
    Worker: job.worker,
    Created: moment(job.created_at),
    Due: job.awaited_signal === null && moment(job.run_at),
    Started: moment(started_at),
    Finished: moment(finished_at),
    Took: started_at && finished_at && duration((Date.parse(finished_at) - Date.parse(started_at)) / 1000),
  };
  return h(
    "dl",
    { class: "card facts" },
    Object.entries(shown).flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])),
  );
}

/** @type {import("./route.js").View} */
export async function jobView({ database, id }) {
  /** @type {WholeJob} */
  const job = await get(inDatabase(database, "jobs", id), {}, { reviver: keepDigits });
  const queue = job.status === "pending" ? (await getQueues(database)).find(({ queue }) => queue === job.queue) : undefined;
  return () => [
    heading(`#${job.id} ${job.kind}`, ...tools(database, job)),
    blockage(database, job),
    h(
      "div",
      { class: "job" },
      facts(database, job),
      h(
        "div",
        {},
        job.status === "pending" && waits(database, job, queue),
        json("Arguments", job.args),
        json("Meta", job.meta),
        steps(job),
        json("Progress", job.progress),
        json("Result", job.result),
        attempts(job),
        waiters(database, job),
      ),
    ),
  ];
}
