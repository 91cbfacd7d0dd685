// Retrying, cancelling and deleting jobs. Each request names the jobs as the dialog counted them, and the server changes no others.

import { asFailure, Failure, get, inDatabase, post } from "./api.js";
import { h } from "./dom.js";
import { count, counted, statusName } from "./format.js";
import { ask, button, toast } from "./parts.js";
import { address } from "./route.js";

/**
 * @typedef {{name: string, verb: string, done: string, statuses: string[], effect: string}} Action
 * @typedef {{seen: string[], counts: Record<string, number>, cancels: number, more: boolean}} Plan
 * @typedef {{changed: number, skipped: number, next?: string}} Progress
 * @typedef {import("./jobs.js").Filter} Filter
 */

/** So many keep a URL within the 8 KB that proxies allow. */
const jobsPerRequest = 250;

/** @type {Action[]} */
export const actions = [
  {
    name: "retry",
    verb: "Retry",
    done: "Retried",
    statuses: ["failed", "cancelled", "pending"],
    effect: "A failed or cancelled job gets a new set of attempts.",
  },
  {
    name: "cancel",
    verb: "Cancel",
    done: "Cancelled",
    statuses: ["pending", "in_progress", "blocked", "suspended"],
    effect: "A cancelled job can be retried.",
  },
  {
    name: "delete",
    verb: "Delete",
    done: "Deleted",
    statuses: ["pending", "failed", "cancelled", "completed", "blocked", "suspended"],
    effect: "This cannot be undone.",
  },
];

/** @type {(action: Action, cancels: number) => import("./dom.js").Child} */
const sideEffect = ({ name }, cancels) =>
  name !== "retry" &&
  cancels > 0 &&
  h(
    "p",
    { class: "bad" },
    `This also cancels ${counted(cancels, "waiting job")}`,
    name === "delete" ? ", which then cannot be retried." : ".",
  );

/** @type {(database: string, job: import("./job.js").WholeJob, action: Action) => Promise<string|undefined>} */
export async function changeOne(database, { id, queue, status, seen, cancels }, action) {
  const { name, verb, done } = action;
  const effect = name === "retry" && status === "pending" ? "It stops waiting for its time." : action.effect;
  if (!(await ask(`${verb} job ${id}?`, `${verb} 1 job`, h("p", {}, effect), sideEffect(action, cancels)))) return;
  await post(inDatabase(database, "jobs", id, name), { seen });
  if (name === "delete") location.replace(address(["jobs", database], { queue, status }));
  return `${done} job ${id}.`;
}

/** @type {(database: string, filter: Filter) => string} */
function scopeOf(database, filter) {
  const terms = Object.entries(filter).flatMap(([name, value]) =>
    value ? [`${name} ${name === "status" ? statusName(value) : value}`] : [],
  );
  return `In ${database}${terms.length > 0 ? `, with ${terms.join(", ")}` : ""}:`;
}

/** @type {(scope: string, action: Action, plan: Plan, scheduled: Plan|null) => Promise<string[]|null>} the jobs that were confirmed */
async function confirmPlan(scope, action, plan, scheduled) {
  const later = scheduled?.seen ?? [];
  /** @type {(total: number) => string} */
  const label = (total) => `${action.verb} ${counted(total, "job")}`;
  /** @type {(event: Event) => void} */
  const onchange = (event) => {
    const box = /** @type {HTMLInputElement} */ (event.target);
    const text = label(plan.seen.length + (box.checked ? later.length : 0));
    box.form?.querySelector("h2")?.replaceChildren(`${text}?`);
    box.form?.querySelector(".primary")?.replaceChildren(text);
  };
  const answer = await ask(
    `${label(plan.seen.length)}?`,
    label(plan.seen.length),
    h("p", {}, h("strong", {}, scope)),
    h(
      "ul",
      {},
      Object.entries(plan.counts).map(([status, total]) => h("li", {}, `${count(total)} ${statusName(status)}`)),
    ),
    (plan.more || scheduled?.more) && h("p", {}, "More jobs match than one change can take. Repeat it for the others."),
    h("p", {}, action.effect),
    sideEffect(action, plan.cancels),
    later.length > 0 &&
      h(
        "label",
        { class: "choice" },
        h("input", { type: "checkbox", name: "start", onchange }),
        `Also start ${counted(later.length, "scheduled job")} now`,
      ),
  );
  return answer && (answer.start ? plan.seen.concat(later) : plan.seen);
}

/** @type {(database: string, action: Action, jobs: string[]) => Promise<string>} */
async function carryOut(database, action, jobs) {
  let [changed, skipped, stopped] = [0, 0, false];
  const stop = () => {
    stopped = true;
  };
  const soFar = () => `${action.done} ${count(changed)} of ${counted(jobs.length, "job")}`;
  while (changed + skipped < jobs.length && !stopped) {
    toast(`${soFar()} so far. Keep this page open.`, true, button("Stop", stop));
    const batch = jobs.slice(changed + skipped, changed + skipped + jobsPerRequest);
    try {
      /** @type {Progress} */
      const progress = await post(inDatabase(database, "jobs", action.name), { seen: batch.join("_") });
      changed += progress.changed;
      skipped += progress.skipped;
    } catch (error) {
      const { message, hint, answer } = asFailure(error);
      changed += answer.changed ?? 0;
      // A commit may have happened whose answer was lost.
      const unsure = batch.length - (answer.changed ?? 0) - (answer.skipped ?? 0);
      throw new Failure(message, hint, {}, `${soFar()}, and perhaps up to ${count(unsure)} more, before this failed`);
    }
  }
  const left = skipped > 0 ? ` Left ${count(skipped)} that had changed meanwhile, were locked, or cannot be changed.` : "";
  return changed + skipped < jobs.length ? `${soFar()}, then stopped.${left}` : `${action.done} ${counted(changed, "job")}.${left}`;
}

/** @type {(database: string, filter: Filter, action: Action) => Promise<string|undefined>} */
export async function changeAll(database, filter, action) {
  /** @type {(name: string) => Promise<Plan>} */
  const planOf = (name) => get(inDatabase(database, "jobs", "plan"), { ...filter, action: name });
  const view = location.hash;
  const plan = await planOf(action.name);
  const scheduled = action.name === "retry" ? await planOf("start") : null;
  if (location.hash !== view) return;
  if (plan.seen.length === 0 && !scheduled?.seen.length) return `None of these jobs can be ${action.done.toLowerCase()}.`;
  const jobs = await confirmPlan(scopeOf(database, filter), action, plan, scheduled);
  // Nobody watches a long change to its end, and nothing else on the page says what it skipped.
  if (jobs) toast(await carryOut(database, action, jobs), true);
}
