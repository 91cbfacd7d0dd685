import { get, inDatabase, keepDigits, post } from "./api.js";
import { h } from "./dom.js";
import { absolute, duration } from "./format.js";
import { actions } from "./jobs.js";
import { act, ask, badge, button, heading, link, when } from "./parts.js";
import { getQueues, limitsOf } from "./queues.js";
import { address } from "./route.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {{id: number, reason: "after"|"key"|"unique_key", kind: string, status: string}} Blocker
 * @typedef {import("./jobs.js").Job & {args: unknown, result: unknown, progress: unknown, worker: string|null, unique_key: string|null,
 *   after: number[]|null, errors: {attempt: number, at: string, error: string}[], waits_for: Blocker[]}} WholeJob
 */

const reasons = { after: "must complete first", key: "is ahead of it in its key", unique_key: "has the same unique key" };

/** @type {(title: string, ...content: (Child|Child[])[]) => HTMLElement} */
const section = (title, ...content) =>
  h("section", { class: "card", "aria-label": title, "data-key": title }, h("h2", {}, title), ...content);

/** @type {(title: string, value: unknown) => Child} */
const json = (title, value) => value !== null && section(title, h("pre", { tabindex: 0 }, JSON.stringify(value, null, 2)));

/** @type {(database: string, job: WholeJob, action: import("./jobs.js").Action) => Promise<string|undefined>} */
async function change(database, { id, queue, status }, { name, verb, done, effect }) {
  if (!(await ask(`${verb} job ${id}?`, `${verb} 1 job`, h("p", {}, effect)))) return;
  await post(inDatabase(database, "jobs", id, name));
  if (name === "delete") location.replace(address(["jobs", database], { queue, status }));
  return `${done} job ${id}.`;
}

/** @type {(database: string, job: WholeJob, queue: import("./queues.js").Queue|undefined) => HTMLElement} */
function waits(database, job, queue) {
  /** @type {Child[][]} */
  const causes = job.waits_for.map(({ id, kind, status, reason }) => [
    link(address(["jobs", database, id]), `#${id} ${kind}`),
    badge(status),
    ` ${reasons[reason]}.`,
  ]);
  if (Date.parse(job.run_at) > Date.now()) causes.push(["Its time, ", when(job.run_at), "."]);
  if (queue?.paused) causes.push(["Its queue, which is ", link(address(["queues", database]), "paused"), "."]);
  if (causes.length === 0)
    causes.push([`A free worker of the queue ${job.queue}`, queue && limitsOf(queue) && `, within its limit of ${limitsOf(queue)}`, "."]);
  return section(
    "Waits for",
    h(
      "ul",
      {},
      causes.map((cause) => h("li", {}, cause)),
    ),
  );
}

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
  return section("Attempts", items.length > 0 ? h("ol", { class: "attempts" }, items) : h("p", { class: "faint" }, "None has ended."));
}

/** @type {(database: string, job: WholeJob) => HTMLElement} */
function facts(database, job) {
  /** @type {(time: string|null) => Child} */
  const moment = (time) => time && h("span", {}, when(time), h("div", { class: "faint" }, absolute(time)));
  const { queue, kind, key, started_at, finished_at, after } = job;
  /** @type {Record<string, Child>} */
  const shown = {
    Status: badge(job.status),
    Queue: link(address(["jobs", database], { queue }), queue),
    Kind: link(address(["jobs", database], { kind }), kind),
    Key: key && link(address(["jobs", database], { queue, key }), key),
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
    Attempt: `${job.attempt} of ${job.max_attempts}`,
    Worker: job.worker,
    Created: moment(job.created_at),
    Due: moment(job.run_at),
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
  const job = await get(inDatabase(database, "jobs", id), {}, keepDigits);
  const queue = job.status === "pending" ? (await getQueues(database)).find(({ queue }) => queue === job.queue) : undefined;
  const offered = actions.filter(({ statuses }) => statuses.includes(job.status));
  return () => [
    heading(
      `#${job.id} ${job.kind}`,
      ...offered.map((action) => button(`${action.verb}…`, () => act(() => change(database, job, action)), { "data-key": action.name })),
    ),
    h(
      "div",
      { class: "job" },
      facts(database, job),
      h(
        "div",
        {},
        job.status === "pending" && waits(database, job, queue),
        json("Arguments", job.args),
        json("Progress", job.progress),
        json("Result", job.result),
        attempts(job),
      ),
    ),
  ];
}
