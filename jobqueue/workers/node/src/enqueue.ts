import { column, type Database } from "./database.js";
import { toJSON } from "./json.js";
import { around, type Middleware } from "./middleware.js";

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
  /** What becomes of the job when one of `after` has failed. Default: "wait". */
  ifFailed?: "wait" | "cancel" | "run";
  /** The tenants of a queue take turns, and may have limits. */
  tenant?: string;
  /** For middleware, such as the context of a trace. */
  meta?: Record<string, unknown>;
}

/** Enqueues through middleware. Without any, the functions enqueue and enqueueMany do the same. */
export class Client {
  readonly #middleware: Middleware[];

  /** The first middleware is the outermost. */
  constructor({ middleware = [] }: { middleware?: Middleware[] } = {}) {
    this.#middleware = [...middleware];
  }

  async enqueue(db: Database, job: JobSpec): Promise<string> {
    const [id] = await this.enqueueMany(db, [job]);
    return id as string;
  }

  async enqueueMany(db: Database, jobs: JobSpec[]): Promise<string[]> {
    const copies = jobs.map((job) => ({ ...job, meta: job.meta && { ...job.meta } })); // for middleware to change
    let ids: string[] | undefined;
    await around(
      this.#middleware.map((layer) => layer.enqueue?.bind(layer)),
      copies,
      async () => {
        ids = await enqueueMany(db, copies);
      },
    );
    if (!ids) throw new Error("a middleware returned although the jobs were not enqueued");
    return ids;
  }
}

/** Adds a job and returns its id. Given a transaction, the job exists only if that commits. */
export async function enqueue(db: Database, job: JobSpec): Promise<string> {
  const [id] = await enqueueMany(db, [job]);
  return id as string;
}

/** Adds all the jobs or none, and returns their ids in order. */
export async function enqueueMany(db: Database, jobs: JobSpec[]): Promise<string[]> {
  // Every field is passed on, so that Postgres refuses a misspelt one.
  const named = jobs.map((job) => {
    if (job.runAt instanceof Date && Number.isNaN(job.runAt.getTime()))
      throw new RangeError("runAt is an invalid date");
    return Object.fromEntries(
      Object.entries(job).map(([name, value]) => [name.replace(/[A-Z]/g, (c) => `_${c.toLowerCase()}`), value]),
    );
  });
  const ids = await column(db, "SELECT id::text AS value FROM pgherald.enqueue_many($1::text::jsonb) id", [
    toJSON(named),
  ]);
  return ids as string[];
}

/** Wakes the jobs that await this name, now or later. The first signal of a name wins: any other resolves to false. */
export async function signal(db: Database, name: string, payload?: unknown): Promise<boolean> {
  const [first] = await column(db, "SELECT pgherald.signal($1::text, $2::text::jsonb)::text AS value", [
    name,
    toJSON(payload),
  ]);
  return first === "true";
}
