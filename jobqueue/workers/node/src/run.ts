import { once, setMaxListeners } from "node:events";
import type pg from "pg";
import { Attempt, CLAIM, type Claimed, SHUTDOWN, type Surroundings } from "./attempt.js";
import { Backoff, Bell, endsWithin, type Logger, type Session, sleep, socketOf } from "./connection.js";
import { sqlState } from "./database.js";
import type { Job } from "./job.js";
import { Lane } from "./lane.js";

export interface Settings {
  queues: Record<string, number>;
  leaseMs: number;
  timeoutMs: number;
  shutdownTimeoutMs: number;
  name: string;
  logger: Logger;
}

/** Calls a job's handler, and resolves to its result. */
export type Dispatch = (job: Job, attempt: Attempt, run: Run) => Promise<string | null>;

interface Queue {
  name: string;
  free: number;
  mayHaveJobs: boolean;
}

// How long aborted handlers have to return, and their outcomes to be stored.
const LAST_WORDS_MS = 5000;
const EXTEND = "SELECT id || ' ' || attempt AS lost FROM pgherald._extend_many($1, $2, $3)";

/** One call of Worker.run or Worker.drain: its claims, its leases and its shutdown. */
export class Run implements Surroundings {
  readonly lane: Lane;
  readonly #ending = new AbortController();
  readonly ended = this.#ending.signal;
  readonly #pool: pg.Pool;
  readonly #settings: Settings;
  readonly #dispatch: Dispatch;
  readonly #queues = new Map<string, Queue>(); // by channel
  readonly #attempts = new Map<Attempt, Promise<void>>();
  readonly #transactions = new Set<pg.PoolClient>();
  readonly #bell = new Bell();

  constructor(pool: pg.Pool, settings: Settings, dispatch: Dispatch) {
    this.lane = new Lane(pool);
    this.#pool = pool;
    this.#settings = settings;
    this.#dispatch = dispatch;
    for (const [name, free] of Object.entries(settings.queues)) {
      this.#queues.set(`pgherald_jobs_${name}`, { name, free, mayHaveJobs: true });
    }
    setMaxListeners(0, this.ended); // every attempt may sleep on it
  }

  readonly warn = (message: string): void => this.#settings.logger.warn(`pgherald: ${message}`);

  async until(stop: AbortSignal): Promise<void> {
    await this.#withLeases(async () => {
      const stopped = stop.aborted ? Promise.resolve() : once(stop, "abort", { signal: this.ended }).catch(ignore);
      await Promise.race([stopped, this.#start()]);
      const claims = this.#keep("claims", stop, (session) => this.#claim(session, stop));
      await stopped;
      this.#bell.ring();

      // A claim in flight may still bring jobs, or may never be answered.
      const finished = claims.then(() => Promise.all(this.#attempts.values()));
      if (await endsWithin(this.#settings.shutdownTimeoutMs, finished)) return;
      for (const attempt of this.#attempts.keys()) attempt.controller.abort(SHUTDOWN);
      await endsWithin(LAST_WORDS_MS, Promise.all(this.#attempts.values()));
      const left = this.#attempts.size;
      if (left > 0)
        throw new Error(`${left} jobs were still running or unrecorded, and will run again when their leases expire`);
    });
  }

  async drain(): Promise<void> {
    await this.#withLeases(async () => {
      await this.#start();
      await this.lane.withSession(undefined, async (session) => {
        await session.open();
        for (let busy = true; busy; ) {
          busy = this.#attempts.size > 0; // one that ends during the claims may free a job that they have missed
          for (const queue of this.#queues.values()) if (queue.free > 0) await this.#claimFrom(queue, session);
          if (this.#attempts.size === 0) continue;
          busy = true;
          await this.#bell.wait();
        }
      });
    });
  }

  /** Watches the leases while work lasts, and leaves no connection open afterwards. */
  async #withLeases(work: () => Promise<void>): Promise<void> {
    this.#pool.on("error", ignore); // it has dropped that idle client already
    const watchdog = setInterval(() => this.#watchLeases(), Math.min(this.#settings.leaseMs / 8, 1000));
    try {
      await work();
    } finally {
      this.#ending.abort();
      clearInterval(watchdog);
      for (const attempt of this.#attempts.keys()) attempt.controller.abort(SHUTDOWN);
      for (const tx of this.#transactions) this.giveBack(tx, true);
      if (!(await this.lane.close())) await this.#cutIdleClients();
      this.#pool.off("error", ignore);
    }
  }

  /** The server may be silent. Then the pool's idle clients would keep the process alive after pool.end. */
  async #cutIdleClients(): Promise<void> {
    while (this.#pool.idleCount > 0 && this.#pool.waitingCount === 0 && !this.#pool.ending) {
      this.giveBack(await this.#borrow(), true);
    }
  }

  /** Turns a wrong address, a missing schema or a missing grant into an error, then starts the heartbeats. */
  async #start(): Promise<void> {
    try {
      await this.lane.query(CLAIM, ["any", 0, "1s", this.#settings.name]);
      await this.lane.query(EXTEND, [[], [], "1s"]);
    } catch (error) {
      if (!["3F000", "42883"].includes(sqlState(error))) throw error;
      throw new Error("the schema pgherald is missing or out of date: run `pgherald migrate`", { cause: error });
    }
    void this.#keep("heartbeats", this.ended, (session) => this.#extendLeases(session)); // ends as the lane closes
  }

  /** Restarts a part that works until its connection fails. */
  async #keep(part: string, until: AbortSignal, work: (session: Session) => Promise<void>): Promise<void> {
    for (const backoff = new Backoff(); !until.aborted; await backoff.sleep(until)) {
      await this.lane.withSession(this.#bell, work).catch((error) => {
        if (!until.aborted) this.warn(`the worker will reconnect for ${part}: ${error}`);
      });
    }
  }

  async #claim(session: Session, stop: AbortSignal): Promise<void> {
    const ring = (queues: Iterable<Queue | undefined>): void => {
      for (const queue of queues) if (queue) queue.mayHaveJobs = true;
      this.#bell.ring();
    };
    session.client.on("notification", ({ channel }) => ring([this.#queues.get(channel)]));
    session.onLoss(() => ring(this.#queues.values()));
    await session.open([...this.#queues.keys()]);
    ring(this.#queues.values()); // for whatever rang while nobody listened
    while (!stop.aborted) {
      await this.#bell.wait();
      session.throwIfFailed();
      for (const queue of this.#queues.values()) {
        if (queue.mayHaveJobs && queue.free > 0 && !stop.aborted) await this.#claimFrom(queue, session);
      }
    }
  }

  async #claimFrom(queue: Queue, session: Session): Promise<void> {
    const { leaseMs, name } = this.#settings;
    const sent = performance.now();
    const wanted = queue.free;
    queue.mayHaveJobs = false; // a ring during the claim may be for a newer job
    const { rows } = await session.client.query<Claimed>(CLAIM, [queue.name, wanted, `${leaseMs} ms`, name]);
    queue.mayHaveJobs ||= rows.length === wanted;
    for (const row of rows) {
      const attempt = new Attempt(queue.name, row, sent, this);
      queue.free--;
      const work = attempt.run((job) => this.#dispatch(job, attempt, this));
      this.#attempts.set(
        attempt,
        work.then(() => {
          this.#attempts.delete(attempt);
          queue.free++;
          this.#bell.ring();
        }),
      );
    }
  }

  /** Begins a handler's transaction. A connection that died in the pool, or leads to a standby, must not cost the job an attempt. */
  async begin(signal: AbortSignal): Promise<pg.PoolClient> {
    for (const backoff = new Backoff(); ; await backoff.sleep(signal)) {
      signal.throwIfAborted();
      let tx: pg.PoolClient | undefined;
      try {
        tx = await this.#borrow();
        signal.throwIfAborted();
        await tx.query("BEGIN READ WRITE");
        return tx;
      } catch (error) {
        if (tx) this.giveBack(tx, true);
        if (!signal.aborted) this.warn(`will try again to begin a transaction: ${error}`);
      }
    }
  }

  async #borrow(): Promise<pg.PoolClient> {
    const client = await this.#pool.connect();
    client.on("error", ignore); // its queries fail too
    this.#transactions.add(client);
    return client;
  }

  giveBack(tx: pg.PoolClient, broken: boolean): void {
    if (!this.#transactions.delete(tx)) return; // shutdown has taken it away
    if (!broken) tx.off("error", ignore);
    tx.release(broken);
    if (broken) socketOf(tx)?.destroy();
  }

  /** Extends the leases of which an eighth has passed, so that short jobs cost none. */
  async #extendLeases(session: Session): Promise<void> {
    const { leaseMs, timeoutMs } = this.#settings;
    await session.open();
    while (!this.ended.aborted) {
      session.throwIfFailed();
      const now = performance.now();
      const due = [...this.#attempts.keys()].filter(
        (a) => now - a.renewed > leaseMs / 8 && now - a.started < timeoutMs,
      );
      if (due.length > 0) {
        const { rows } = await session.client.query(EXTEND, [
          due.map((a) => a.row.id),
          due.map((a) => a.row.attempt),
          `${leaseMs} ms`,
        ]);
        const lost = new Set(rows.map((row) => row.lost));
        for (const attempt of due) {
          if (lost.has(`${attempt.row.id} ${attempt.row.attempt}`)) attempt.lose();
          else attempt.renewed = now;
        }
      }
      await sleep(Math.min(leaseMs / 4, 5000), this.ended);
    }
  }

  /** Stops the handlers whose leases could not be extended: by now their jobs may be running elsewhere. */
  #watchLeases(): void {
    const now = performance.now();
    for (const attempt of this.#attempts.keys()) {
      if (now - attempt.started > this.#settings.timeoutMs)
        attempt.controller.abort(new Error("the job's timeout has passed"));
      else if (now - attempt.renewed > this.#settings.leaseMs) attempt.lose();
    }
  }
}

function ignore(): void {}
