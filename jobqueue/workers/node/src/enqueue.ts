import type { Queryable } from "./connection.js";

/** The arguments of pgherald.enqueue. */
export interface JobSpec {
  /** 1 to 49 characters of a-z, 0-9 and _. */
  queue: string;
  /** Selects the handler. */
  kind: string;
  /** JSON of up to 1 MiB. */
  args?: unknown;
  /** Jobs of one key run one at a time, in order. */
  key?: string;
  /** Smaller first. */
  priority?: number;
  runAt?: Date;
  maxAttempts?: number;
  /** A repeat within the dedupe window returns the first job's id. */
  dedupeKey?: string;
  /** At most one pending job of the queue has it. */
  uniqueKey?: string;
  onDuplicate?: "keep" | "replace" | "debounce";
  /** The ids of jobs that must complete first. */
  after?: string[];
}

/** Adds a job and returns its id. Given a client in a transaction, the job exists only if that commits. */
export async function enqueue(db: Queryable, job: JobSpec): Promise<string> {
  const [id] = await enqueueMany(db, [job]);
  return id as string;
}

/** Adds all the jobs or none, and returns their ids in order. */
export async function enqueueMany(db: Queryable, jobs: JobSpec[]): Promise<string[]> {
  // Every field is passed on, so that Postgres refuses a misspelt one.
  const named = jobs.map((job) => {
    if (job.runAt instanceof Date && Number.isNaN(job.runAt.getTime()))
      throw new RangeError("runAt is an invalid date");
    return Object.fromEntries(
      Object.entries(job).map(([name, value]) => [name.replace(/[A-Z]/g, (c) => `_${c.toLowerCase()}`), value]),
    );
  });
  const { rows } = await db.query("SELECT id::text FROM pgherald.enqueue_many($1) id", [JSON.stringify(named)]);
  return rows.map((row) => row.id);
}
