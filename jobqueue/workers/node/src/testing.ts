// Helpers for the tests of code that enqueues or handles jobs. They throw, so they suit any test runner.
import { column, type Database } from "./database.js";
import type { Job, Predecessor } from "./job.js";
import { parseJSON, toJSON } from "./json.js";
import { BAD_RESULT, decode, encode, jobMethods, type Store } from "./steps.js";
import type { Worker } from "./worker.js";

/** A job matches if it has all that is given. Its arguments must contain args, as with jsonb's @>. */
export interface Filter {
  queue?: string;
  kind?: string;
  key?: string;
  tenant?: string;
  status?: string;
  args?: unknown;
}

/** A row of the view pgherald.jobs. */
export interface JobRecord extends Record<string, unknown> {
  id: string;
  queue: string;
  kind: string;
  status: string;
  args: unknown;
  errors: { attempt: number; at: string; error: string }[];
}

const LIST = `SELECT (to_jsonb(j) || jsonb_build_object('id', id::text))::text AS value FROM pgherald.jobs j
  WHERE to_jsonb(j) @> $1::text::jsonb ORDER BY id DESC LIMIT 10`;
const FAILURES = `SELECT format('job %s (%s), attempt %s: %s', id, kind, e->>'attempt', e->>'error') AS value
  FROM pgherald.jobs, jsonb_array_elements(errors) e WHERE status <> 'cancelled'`;

/** Returns the one job that matches, and throws if there is none or more. A transaction also sees its uncommitted jobs. */
export async function requireEnqueued(db: Database, filter: Filter): Promise<JobRecord> {
  const jobs = await column(db, LIST, [toJSON(filter)]);
  if (jobs.length > 1) throw new Error(`more than one job matches ${toJSON(filter)}:${describe(jobs)}`);
  if (jobs[0]) return parseJSON(jobs[0]) as JobRecord;
  throw new Error(`no job matches ${toJSON(filter)}; the latest jobs are:${describe(await column(db, LIST, ["{}"]))}`);
}

/** Throws if a job matches. */
export async function requireNotEnqueued(db: Database, filter: Filter): Promise<void> {
  const jobs = await column(db, LIST, [toJSON(filter)]);
  if (jobs.length > 0) throw new Error(`jobs match ${toJSON(filter)}:${describe(jobs)}`);
}

/** Calls worker.drain, and throws if an attempt failed meanwhile. A test that expects a failure calls that method itself. */
export async function drain(db: Database, worker: Worker): Promise<void> {
  const known = new Set(await column(db, FAILURES, []));
  await worker.drain();
  const failures = (await column(db, FAILURES, [])).filter((failure) => !known.has(failure));
  if (failures.length > 0) throw new Error(`attempts failed:\n${failures.join("\n")}`);
}

export interface RunOptions extends Partial<Pick<Job, "attempt" | "attemptsLeft" | "key" | "tenant" | "meta">> {
  /** The steps that earlier attempts have saved. */
  steps?: Record<string, unknown>;
  /** The payloads of the signals that have come. Any other times out. */
  signals?: Record<string, unknown>;
  results?: Predecessor[];
}

/** Calls a handler without a database, and returns its result. Values pass through JSON, and no sleep or signal waits. */
export async function run<Args>(
  handler: (job: Job<Args>) => unknown,
  args: Args,
  options: RunOptions = {},
): Promise<unknown> {
  const { steps = {}, signals = {}, results = [], ...fields } = options;
  const saved = new Map(Object.entries(steps).map(([name, value]) => [name, toJSON(value) ?? "null"]));
  let completed: { result: string | null } | undefined;
  const store: Store = {
    progress: async () => {},
    complete: async (_, result) => {
      completed = { result };
    },
    findStep: async (name) => saved.get(name),
    saveStep: async (name, value) => {
      saved.set(name, value);
      return value;
    },
    sleep: async () => true,
    awaitSignal: async (name) =>
      Object.hasOwn(signals, name)
        ? { state: "signalled", payload: toJSON(signals[name]) }
        : { state: "timed_out", payload: null },
    results: async () => results.map((job) => ({ ...job, result: toJSON(job.result) })),
  };
  const returned = await handler({
    ...{ id: "1", attempt: 1, maxAttempts: 10, attemptsLeft: 9, queue: "test", kind: "test", key: null, tenant: null },
    ...{ priority: 0, createdAt: new Date(), meta: {}, signal: new AbortController().signal },
    args: decode("the arguments", toJSON(args ?? {})) as Args,
    ...fields,
    ...jobMethods(store),
  });
  return decode("the result", completed ? completed.result : encode(BAD_RESULT, returned));
}

function describe(jobs: (string | null)[]): string {
  const records = jobs.map((text) => JSON.parse(text as string) as JobRecord);
  return records
    .map((job) => `\n  job ${job.id}, ${job.status}: ${job.kind} in ${job.queue}, ${toJSON(job.args)?.slice(0, 200)}`)
    .join("");
}
