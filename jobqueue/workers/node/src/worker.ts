import { hostname } from "node:os";
import { inspect } from "node:util";
import type pg from "pg";
import type { Attempt } from "./attempt.js";
import type { Logger } from "./connection.js";
import type { Job } from "./job.js";
import { around, type Middleware } from "./middleware.js";
import { type Dispatch, Run, type Settings } from "./run.js";
import { BAD_RESULT, encode } from "./steps.js";

export interface WorkerOptions {
  /** For each queue to work on, how many of its jobs may run at once. */
  queues: Record<string, number>;
  /** How long the jobs of a dead worker wait for another. A live worker extends it by itself. Default: 30 s. */
  leaseMs?: number;
  /** Aborts a job's signal. If the handler ignores that, its lease is left to expire. Default: 10 minutes. */
  timeoutMs?: number;
  /** How long handlers may go on at shutdown. Then their signals are aborted, and jobs that throw are released. Default: 20 s. */
  shutdownTimeoutMs?: number;
  /** Shown in pgherald.jobs. Default: the host's name and the process id. */
  name?: string;
  /** Gets failures and connection trouble. Default: console. */
  logger?: Logger;
  /** Runs around every handler. The first is the outermost. */
  middleware?: Middleware[];
}

/** Runs the jobs of some queues. Register handlers with handle or handleTx, then call run. */
export class Worker {
  readonly #pool: pg.Pool;
  readonly #settings: Settings;
  readonly #middleware: Middleware[];
  readonly #handlers = new Map<string, Dispatch>();
  #started = false;

  /** The transactions of handleTx come from the pool. For all else the worker opens connections with the pool's settings. */
  constructor(pool: pg.Pool, options: WorkerOptions) {
    const { queues, leaseMs = 30_000, timeoutMs = 600_000, shutdownTimeoutMs = 20_000 } = options;
    const { name = `${hostname()}:${process.pid}`, logger = console, middleware = [] } = options;
    for (const [queue, slots] of Object.entries(queues)) {
      if (!/^[a-z0-9_]{1,49}$/.test(queue)) {
        throw new RangeError(`a queue must be 1 to 49 characters of a-z, 0-9 and _, got ${inspect(queue)}`);
      }
      checkRange(`the concurrency of queue ${queue}`, Number.isInteger(slots) ? slots : Number.NaN, 1, 100_000);
    }
    if (Object.keys(queues).length === 0) throw new RangeError("queues must name at least one queue");
    checkRange("leaseMs", leaseMs, 100, 7 * 86_400_000);
    checkRange("timeoutMs", timeoutMs, 1, Number.POSITIVE_INFINITY);
    checkRange("shutdownTimeoutMs", shutdownTimeoutMs, 0, 7 * 86_400_000);
    this.#pool = pool;
    this.#settings = { queues: { ...queues }, leaseMs, timeoutMs, shutdownTimeoutMs, name, logger };
    this.#middleware = [...middleware];
  }

  /** Returning completes the job, with the value as its result. Throwing fails the attempt; see also GiveUp and Release. */
  handle<Args = unknown>(kind: string, handler: (job: Job<Args>) => unknown): this {
    return this.#register(kind, async (job, attempt) => {
      const result = await handler(job as Job<Args>);
      return attempt.state === "running" ? encode(BAD_RESULT, result) : null;
    });
  }

  /** Like handle, in a transaction that also completes the job, so that its effects in the database happen exactly once. */
  handleTx<Args = unknown>(kind: string, handler: (job: Job<Args>, tx: pg.PoolClient) => unknown): this {
    return this.#register(kind, async (job, attempt, run) => {
      const tx = await run.begin(job.signal);
      let broken = false;
      attempt.transactional = true;
      try {
        const result = await handler(job as Job<Args>, tx);
        if (attempt.state !== "completing") await job.complete(tx, result);
        const { command } = await tx.query("COMMIT");
        if (command !== "COMMIT") throw new Error("the transaction had failed, and was rolled back");
        attempt.state = "ended";
        return null;
      } catch (error) {
        await tx.query("ROLLBACK").catch(() => {
          broken = true;
        });
        throw error;
      } finally {
        run.giveBack(tx, broken);
      }
    });
  }

  #register(kind: string, handler: Dispatch): this {
    if (this.#handlers.has(kind)) throw new Error(`two handlers for the kind ${inspect(kind)}`);
    this.#handlers.set(kind, handler);
    return this;
  }

  /**
   * Works until the signal is aborted, then stops claiming, waits for the handlers and stores their outcomes. It rejects
   * if it cannot start, or if at shutdown it had to leave jobs to their leases. In between it outlasts any outage.
   */
  async run(signal: AbortSignal = new AbortController().signal): Promise<void> {
    await this.#newRun().until(signal);
  }

  /**
   * Works until no job of its queues could start now, those that its handlers enqueue or free included. It waits for no
   * delay, back-off or rate limit. It is for tests and scripts, and may be called again.
   */
  async drain(): Promise<void> {
    await this.#newRun()
      .drain()
      .finally(() => {
        this.#started = false;
      });
  }

  #newRun(): Run {
    if (this.#started) throw new Error("a worker runs only once");
    if (this.#handlers.size === 0) throw new Error("the worker has no handlers, and would fail every job");
    this.#started = true;
    return new Run(this.#pool, this.#settings, (job, attempt, run) => this.#dispatch(job, attempt, run));
  }

  async #dispatch(job: Job, attempt: Attempt, run: Run): Promise<string | null> {
    const handler = this.#handlers.get(job.kind);
    if (!handler) throw new Error(`the worker has no handler for the kind ${inspect(job.kind)}`);
    const layers = this.#middleware.map((layer) => layer.handle?.bind(layer));
    let result: string | null = null;
    await around(layers, job, async () => {
      result = await handler(job, attempt, run);
    });
    return result;
  }
}

function checkRange(name: string, value: number, least: number, most: number): void {
  if (!(value >= least && value <= most))
    throw new RangeError(`${name} must be between ${least} and ${most}, got ${value}`);
}
