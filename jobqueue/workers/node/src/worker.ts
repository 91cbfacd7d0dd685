import { setMaxListeners } from "node:events";
import { hostname } from "node:os";
import { inspect } from "node:util";
import pg from "pg";
import { Backoff, Bell, type Logger, Session, settingsOf, sleep, sqlState } from "./connection.js";
import { GiveUp, type Job, Release } from "./job.js";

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
}

interface Queue {
  name: string;
  free: number;
  mayHaveJobs: boolean;
}

/** A job from its claim until its outcome is stored. Times are those of performance.now. */
interface Attempt {
  job: Job;
  controller: AbortController;
  started: number;
  renewed: number;
  /** Its own transaction is ending the lease, which is then no loss. */
  completing: boolean;
}

/** A call of the SQL function that ends an attempt, with its third argument. */
type Outcome = ["complete" | "fail" | "give_up" | "release", string | null];

const SHUTDOWN = new Error("the worker is shutting down");
const BAD_RESULT = "the handler succeeded, but its result cannot be stored";
// How long aborted handlers have to return, and their outcomes to be stored.
const LAST_WORDS_MS = 5000;
const CLAIM = `SELECT id::text, attempt, kind, args, key, priority, max_attempts AS "maxAttempts", created_at AS "createdAt"
  FROM pgherald.claim($1, $2, $3, $4)`;
// A job that was cancelled as it ran holds its key, and its place under max_running, until this says that it has stopped.
const LET_GO = "SELECT pgherald._end_attempts($1, $2, '{release}', '{NULL}', '{0}')";

/** Runs the jobs of some queues. Register handlers with handle or handleTx, then call run. */
export class Worker {
  readonly #pool: pg.Pool;
  readonly #progressPool: pg.Pool; // handlers may hold every client of the other
  readonly #options: Required<WorkerOptions>;
  readonly #queues = new Map<string, Queue>(); // by channel
  readonly #handlers = new Map<string, (attempt: Attempt) => Promise<Outcome | undefined>>();
  readonly #attempts = new Set<Attempt>();
  readonly #bell = new Bell();
  readonly #ended = new AbortController();
  #started = false;

  /** Transactions and outcomes use the pool. Claims and heartbeats have a connection each, with the pool's settings. */
  constructor(pool: pg.Pool, options: WorkerOptions) {
    const { queues, leaseMs = 30_000, timeoutMs = 600_000, shutdownTimeoutMs = 20_000 } = options;
    const { name = `${hostname()}:${process.pid}`, logger = console } = options;
    this.#pool = pool;
    this.#progressPool = new pg.Pool({ ...settingsOf(pool), min: 0, max: 2 }).on("error", ignore);
    this.#options = { queues, leaseMs, timeoutMs, shutdownTimeoutMs, name, logger };
    for (const [queue, free] of Object.entries(queues)) {
      if (!/^[a-z0-9_]{1,49}$/.test(queue)) {
        throw new RangeError(`a queue must be 1 to 49 characters of a-z, 0-9 and _, got ${inspect(queue)}`);
      }
      checkRange(`the concurrency of queue ${queue}`, Number.isInteger(free) ? free : Number.NaN, 1, 100_000);
      this.#queues.set(`pgherald_jobs_${queue}`, { name: queue, free, mayHaveJobs: true });
    }
    if (this.#queues.size === 0) throw new RangeError("queues must name at least one queue");
    checkRange("leaseMs", leaseMs, 100, 7 * 86_400_000);
    checkRange("timeoutMs", timeoutMs, 1, Number.POSITIVE_INFINITY);
    checkRange("shutdownTimeoutMs", shutdownTimeoutMs, 0, 7 * 86_400_000);
    setMaxListeners(0, this.#ended.signal); // every attempt may sleep on it
  }

  /** Returning completes the job, with the value as its result. Throwing fails the attempt; see also GiveUp and Release. */
  handle<Args = unknown>(kind: string, handler: (job: Job<Args>) => unknown): this {
    return this.#register(kind, async ({ job }) => ["complete", encodeResult(await handler(job as Job<Args>))]);
  }

  /** Like handle, in a transaction that also completes the job, so that its effects in the database happen exactly once. */
  handleTx<Args = unknown>(kind: string, handler: (job: Job<Args>, tx: pg.PoolClient) => unknown): this {
    return this.#register(kind, async (attempt) => {
      const { job } = attempt;
      const tx = await this.#begin(job.signal);
      let broken = false;
      try {
        const result = encodeResult(await handler(job as Job<Args>, tx));
        await tx.query("SELECT pgherald.complete($1, $2, $3)", [job.id, job.attempt, result]).catch((error) => {
          throw refusesData(error) ? new GiveUp(`${BAD_RESULT}: ${error}`) : error;
        });
        attempt.completing = true;
        await tx.query("COMMIT");
        return undefined;
      } catch (error) {
        await tx.query("ROLLBACK").catch(() => {
          broken = true;
        });
        throw error;
      } finally {
        giveBack(tx, broken);
      }
    });
  }

  #register(kind: string, handler: (attempt: Attempt) => Promise<Outcome | undefined>): this {
    if (this.#handlers.has(kind)) throw new Error(`two handlers for the kind ${inspect(kind)}`);
    this.#handlers.set(kind, handler);
    return this;
  }

  /**
   * Works until the signal is aborted, then stops claiming, waits for the handlers and stores their outcomes. It rejects
   * if it cannot start, or if at shutdown it had to leave jobs to their leases. In between it outlasts any outage.
   */
  async run(signal: AbortSignal = new AbortController().signal): Promise<void> {
    if (this.#started) throw new Error("a worker runs only once");
    if (this.#handlers.size === 0) throw new Error("the worker has no handlers, and would fail every job");
    this.#started = true;
    await this.#checkAccess();

    this.#pool.on("error", ignore); // it has dropped that idle client already
    signal.addEventListener("abort", this.#bell.ring);
    const watchdog = setInterval(() => this.#watchLeases(), Math.min(this.#options.leaseMs / 8, 1000));
    const heartbeats = this.#keep("heartbeats", this.#ended.signal, (session) => this.#extendLeases(session));
    await this.#keep("claims", signal, (session) => this.#claim(session, signal));

    await this.#drain(this.#options.shutdownTimeoutMs);
    for (const attempt of this.#attempts) attempt.controller.abort(SHUTDOWN);
    await this.#drain(LAST_WORDS_MS);
    const left = this.#attempts.size;
    this.#ended.abort();
    clearInterval(watchdog);
    await Promise.all([heartbeats, this.#progressPool.end()]);
    signal.removeEventListener("abort", this.#bell.ring);
    this.#pool.off("error", ignore);
    if (left > 0)
      throw new Error(`${left} jobs were still running or unrecorded, and will run again when their leases expire`);
  }

  /** Turns a wrong address, a missing schema or a missing grant into an error at the start. */
  async #checkAccess(): Promise<void> {
    const session = new Session(this.#pool);
    try {
      await session.open();
      await session.client.query(CLAIM, ["any", 0, "1s", this.#options.name]);
      await session.client.query("SELECT pgherald._extend_many('{}', '{}', '1s')");
    } catch (error) {
      if (!["3F000", "42883"].includes(sqlState(error))) throw error;
      throw new Error("the schema pgherald is missing or out of date: run `pgherald migrate`", { cause: error });
    } finally {
      await session.close();
    }
  }

  /** Restarts a part that works until its connection fails. */
  async #keep(part: string, until: AbortSignal, work: (session: Session) => Promise<void>): Promise<void> {
    for (const backoff = new Backoff(); !until.aborted; await backoff.sleep(until)) {
      const session = new Session(this.#pool, this.#bell);
      await work(session).catch((error) => this.#warn(`the worker will reconnect for ${part}: ${error}`));
      await session.close();
    }
  }

  async #claim(session: Session, until: AbortSignal): Promise<void> {
    const ring = (queues: Iterable<Queue | undefined>): void => {
      for (const queue of queues) if (queue) queue.mayHaveJobs = true;
      this.#bell.ring();
    };
    session.client.on("notification", ({ channel }) => ring([this.#queues.get(channel)]));
    session.client.on("notice", () => ring(this.#queues.values())); // with on_loss = "warn", pgherald tells of a loss so
    await session.open([...this.#queues.keys()]);
    for (ring(this.#queues.values()); !until.aborted; await this.#bell.wait()) {
      session.throwIfFailed();
      for (const queue of this.#queues.values()) {
        if (!queue.mayHaveJobs || queue.free === 0 || until.aborted) continue;
        queue.mayHaveJobs = false; // a ring during the claim may be for a newer job
        const { leaseMs, name } = this.#options;
        const [sent, wanted] = [performance.now(), queue.free];
        const { rows } = await session.client.query(CLAIM, [queue.name, wanted, `${leaseMs} ms`, name]);
        queue.mayHaveJobs ||= rows.length === wanted;
        for (const row of rows) void this.#work(queue, row, sent);
      }
      if (until.aborted) return;
    }
  }

  /** Never rejects. */
  async #work(queue: Queue, row: Omit<Job, "queue" | "signal" | "progress">, sent: number): Promise<void> {
    const controller = new AbortController();
    const progress = (value: unknown): Promise<void> => this.#progress(row.id, row.attempt, value);
    const job = { ...row, queue: queue.name, signal: controller.signal, progress };
    const attempt = { job, controller, started: performance.now(), renewed: sent, completing: false };
    this.#attempts.add(attempt);
    queue.free--;
    let outcome: Outcome | undefined;
    try {
      const handler = this.#handlers.get(job.kind);
      if (!handler) throw new Error(`the worker has no handler for the kind ${inspect(job.kind)}`);
      outcome = await handler(attempt);
    } catch (error) {
      if (error instanceof Release) outcome = ["release", `${error.delayMs} ms`];
      else if (error instanceof GiveUp) outcome = ["give_up", describe(error)];
      else outcome = job.signal.reason === SHUTDOWN ? ["release", "0"] : ["fail", describe(error)];
    }
    if (outcome) await this.#store(job, outcome);
    this.#attempts.delete(attempt);
    queue.free++;
    this.#bell.ring();
  }

  /** Storing an outcome twice is harmless, since the attempt no longer holds its job. */
  async #store(job: Job, [verdict, argument]: Outcome, mayRefuse = true): Promise<void> {
    const which = `job ${job.id} (${job.queue}, ${job.kind}), attempt ${job.attempt}`;
    const failure = verdict === "fail" || verdict === "give_up";
    for (const backoff = new Backoff(); !this.#ended.signal.aborted; await backoff.sleep(this.#ended.signal)) {
      try {
        await this.#pool.query(`SELECT pgherald.${verdict}($1, $2, $3)`, [job.id, job.attempt, argument]);
        if (failure) this.#warn(`${which} failed: ${argument}`);
        return;
      } catch (error) {
        if (sqlState(error) === "PH001") {
          await this.#pool.query(LET_GO, [[job.id], [job.attempt]]).catch(ignore); // the lease's end does the same
          return this.#warn(`${which} was cancelled, or lost its lease: outcome discarded`);
        }
        if (mayRefuse && refusesData(error)) {
          const what = verdict === "complete" ? BAD_RESULT : `the outcome ${verdict} cannot be stored`;
          const final = verdict === "complete" || verdict === "give_up";
          const text = escapeToASCII(failure ? String(argument) : `${what}: ${error}`);
          return this.#store(job, [final ? "give_up" : "fail", text], false);
        }
        this.#warn(`will try again to store the outcome of ${which}: ${error}`);
      }
    }
  }

  /** A connection that died in the pool must not cost the job an attempt. */
  async #begin(signal: AbortSignal): Promise<pg.PoolClient> {
    for (const backoff = new Backoff(); ; await backoff.sleep(signal)) {
      signal.throwIfAborted();
      let tx: pg.PoolClient | undefined;
      try {
        tx = await this.#pool.connect();
        tx.on("error", ignore); // its queries fail too
        await tx.query("BEGIN");
        return tx;
      } catch (error) {
        if (tx) giveBack(tx, true);
        this.#warn(`will try again to begin a transaction: ${error}`);
      }
    }
  }

  async #progress(id: string, attempt: number, value: unknown): Promise<void> {
    const json = toJSON(value);
    try {
      await this.#progressPool.query("SELECT pgherald.progress($1, $2, $3)", [id, attempt, json]);
    } catch (error) {
      if (/^(22|PH)/.test(sqlState(error))) throw error;
      this.#warn(`could not store the progress of job ${id}: ${error}`);
    }
  }

  /** Extends the leases of which an eighth has passed, so that short jobs cost none. */
  async #extendLeases(session: Session): Promise<void> {
    const { leaseMs, timeoutMs } = this.#options;
    for (
      await session.open();
      !this.#ended.signal.aborted;
      await sleep(Math.min(leaseMs / 4, 5000), this.#ended.signal)
    ) {
      session.throwIfFailed();
      const now = performance.now();
      const due = [...this.#attempts].filter((a) => now - a.renewed > leaseMs / 8 && now - a.started < timeoutMs);
      if (due.length === 0) continue;
      const { rows } = await session.client.query(
        "SELECT id || ' ' || attempt AS lost FROM pgherald._extend_many($1, $2, $3)",
        [due.map((a) => a.job.id), due.map((a) => a.job.attempt), `${leaseMs} ms`],
      );
      const lost = new Set(rows.map((row) => row.lost));
      for (const attempt of due) {
        if (lost.has(`${attempt.job.id} ${attempt.job.attempt}`)) lose(attempt);
        else attempt.renewed = now;
      }
    }
  }

  /** Stops the handlers whose leases could not be extended: by now their jobs may be running elsewhere. */
  #watchLeases(): void {
    const now = performance.now();
    for (const attempt of this.#attempts) {
      if (now - attempt.started > this.#options.timeoutMs)
        attempt.controller.abort(new Error("the job's timeout has passed"));
      else if (now - attempt.renewed > this.#options.leaseMs) lose(attempt);
    }
  }

  async #drain(ms: number): Promise<void> {
    let over = false;
    const timer = setTimeout(() => {
      over = true;
      this.#bell.ring();
    }, ms);
    while (this.#attempts.size > 0 && !over) await this.#bell.wait();
    clearTimeout(timer);
  }

  #warn(message: string): void {
    this.#options.logger.warn(`pgherald: ${message}`);
  }
}

function ignore(): void {}

function giveBack(tx: pg.PoolClient, broken: boolean): void {
  tx.off("error", ignore);
  tx.release(broken);
}

function lose(attempt: Attempt): void {
  if (!attempt.completing) attempt.controller.abort(new Error("the attempt no longer holds the job"));
}

function toJSON(value: unknown): string | null {
  return JSON.stringify(value ?? undefined) ?? null;
}

/** Running the handler again would only repeat its effects. */
function encodeResult(value: unknown): string | null {
  try {
    return toJSON(value);
  } catch (error) {
    throw new GiveUp(`${BAD_RESULT}: ${error}`);
  }
}

function refusesData(error: unknown): boolean {
  return /^(22|54)/.test(sqlState(error));
}

/** Keeps the text to what Postgres stores. */
function describe(error: unknown): string {
  return inspect(error).slice(0, 8192).replaceAll("\0", "\uFFFD");
}

/** Returns text that every encoding of Postgres can hold. */
function escapeToASCII(text: string): string {
  return text.replace(/[\u0080-\uffff]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

function checkRange(name: string, value: number, least: number, most: number): void {
  if (!(value >= least && value <= most))
    throw new RangeError(`${name} must be between ${least} and ${most}, got ${value}`);
}
