import { inspect } from "node:util";
import { Backoff } from "./connection.js";
import { columnAsWorker, type Database, refusesData, sqlState } from "./database.js";
import { GiveUp, type Job, Release, Suspended } from "./job.js";
import type { Lane, Row } from "./lane.js";
import { BAD_RESULT, decode, jobMethods, type Store } from "./steps.js";

/** A row of CLAIM. The arguments are decoded later, so that those which cannot be fail only their own job. */
export interface Claimed {
  id: string;
  attempt: string;
  kind: string;
  args: string;
  key: string | null;
  priority: string;
  max_attempts: string;
  created_ms: string;
  tenant: string | null;
  meta: string | null;
  attempts_left: string;
}

export const CLAIM = `SELECT id, attempt, kind, args, key, priority, max_attempts, tenant, meta, attempts_left,
  extract(epoch FROM created_at) * 1000 AS created_ms FROM pgherald.claim_jobs($1, $2, $3, $4)`;

/** A call of the SQL function that ends an attempt, with its third argument. */
type Outcome = ["complete" | "fail" | "give_up" | "release", string | null];

/** What an attempt needs of its worker. */
export interface Surroundings {
  lane: Lane;
  /** Aborted when the worker has stopped for good. */
  ended: AbortSignal;
  warn(message: string): void;
}

export const SHUTDOWN = new Error("the worker is shutting down");
// A job that was cancelled as it ran holds its key, and its place under max_running, until this says that it has stopped.
const LET_GO = "SELECT pgherald._end_attempts($1, $2, '{release}', '{NULL}', '{0}')";
const LOCKED = "55P03";
// A transaction that has saved a step locks the job, and would never end if its handler waited for that lock.
const OWN_LOCK_MS = 5000;
const OWN_LOCK = "the job is locked: end the transaction that saved a step before the job's next step or wait";
// Another try would end the same way: bad data, no right, a limit, or one of the schema's own.
const LASTING = /^(22|42|54|PH)/;

/** A job from its claim until its outcome is stored. Times are those of performance.now. */
export class Attempt implements Store {
  readonly started = performance.now();
  readonly controller = new AbortController();
  /**
   * completing: a transaction of the handler's has completed the job, and may have committed.
   * ended: that is known to have committed, or the job is suspended.
   */
  state: "running" | "completing" | "ended" = "running";
  transactional = false;
  readonly #worker: Surroundings;
  #steps: Promise<Map<string, string>> | undefined;
  readonly #stepsInDoubt = new Set<string>(); // saved in a transaction, which may have rolled back

  constructor(
    readonly queue: string,
    readonly row: Claimed,
    public renewed: number,
    worker: Surroundings,
  ) {
    this.#worker = worker;
  }

  /** Calls the handler, which returns the job's result, and stores the outcome. Never rejects. */
  async run(handler: (job: Job) => Promise<string | null>): Promise<void> {
    let outcome: Outcome;
    let failure: string | undefined;
    try {
      outcome = ["complete", await handler(this.#job())];
      // This is stored only if the attempt still holds the job.
      if (this.state === "completing")
        outcome = ["fail", "the handler completed the job in a transaction that did not commit"];
    } catch (error) {
      outcome = this.#judge(error);
      if (!(error instanceof Suspended || error instanceof Release)) failure = describe(error);
    }
    const held = this.state !== "ended" && (await this.#store(outcome));
    if (held) return;
    if (this.state === "running") this.#worker.warn(`${this} was cancelled, or lost its lease: outcome discarded`);
    else if (failure) this.#worker.warn(`${this} had ended when its handler failed: ${failure}`);
  }

  /** Tells the handler, unless it is what ended the lease. */
  lose(): void {
    if (this.state === "running") this.controller.abort(new Error("the attempt no longer holds the job"));
  }

  toString(): string {
    return `job ${this.row.id} (${this.queue}, ${this.row.kind}), attempt ${this.row.attempt}`;
  }

  #job(): Job {
    const { row } = this;
    return {
      id: row.id,
      attempt: Number(row.attempt),
      maxAttempts: Number(row.max_attempts),
      attemptsLeft: Number(row.attempts_left),
      queue: this.queue,
      kind: row.kind,
      key: row.key,
      tenant: row.tenant,
      priority: Number(row.priority),
      createdAt: new Date(Number(row.created_ms)),
      args: decode("the arguments", row.args),
      meta: (decode("meta", row.meta) ?? {}) as Record<string, unknown>,
      signal: this.controller.signal,
      ...jobMethods(this),
    };
  }

  #judge(error: unknown): Outcome {
    if (error instanceof Release) return ["release", `${error.delayMs} ms`];
    if (error instanceof GiveUp) return ["give_up", describe(error)];
    return this.controller.signal.reason === SHUTDOWN ? ["release", "0"] : ["fail", describe(error)];
  }

  /** Resolves to false if the attempt no longer held its job. So storing an outcome twice is harmless. */
  async #store([verdict, argument]: Outcome, mayRefuse = true): Promise<boolean> {
    const { lane, ended, warn } = this.#worker;
    const { id, attempt } = this.row;
    const failure = verdict === "fail" || verdict === "give_up";
    for (const backoff = new Backoff(); !ended.aborted; await backoff.sleep(ended)) {
      try {
        await lane.query(`SELECT pgherald.${verdict}($1, $2, $3)`, [id, attempt, argument]);
        if (failure) warn(`${this} failed: ${argument}`);
        break;
      } catch (error) {
        if (sqlState(error) === "PH001") {
          if (this.state === "running") await lane.query(LET_GO, [[id], [attempt]]).catch(() => {}); // as the lease's end would
          return false;
        }
        if (mayRefuse && refusesData(error)) {
          const what = verdict === "complete" ? BAD_RESULT : `the outcome ${verdict} cannot be stored`;
          const final = verdict === "complete" || verdict === "give_up";
          const text = escapeToASCII(failure ? String(argument) : `${what}: ${error}`);
          return this.#store([final ? "give_up" : "fail", text], false);
        }
        if (sqlState(error) !== LOCKED) warn(`will try again to store the outcome of ${this}: ${error}`);
      }
    }
    return true;
  }

  /** Outlasts an outage, for as long as the handler may go on. */
  async #ask(text: string, values: unknown[]): Promise<Row[]> {
    const { signal } = this.controller;
    const began = performance.now();
    for (const backoff = new Backoff(); ; await backoff.sleep(signal)) {
      try {
        return await this.#worker.lane.query(text, values);
      } catch (error) {
        if (signal.aborted || LASTING.test(sqlState(error))) throw error;
        if (sqlState(error) !== LOCKED) this.#worker.warn(`${this} will try again to reach the database: ${error}`);
        else if (this.#stepsInDoubt.size > 0 && performance.now() - began > OWN_LOCK_MS) throw new Error(OWN_LOCK);
      }
    }
  }

  async #value(text: string, values: (string | null)[], tx?: Database): Promise<string | null | undefined> {
    return tx ? (await columnAsWorker(tx, text, values))[0] : (await this.#ask(text, values))[0]?.value;
  }

  async progress(value: string | null): Promise<void> {
    try {
      await this.#worker.lane.query("SELECT pgherald.progress($1, $2, $3)", [this.row.id, this.row.attempt, value]);
    } catch (error) {
      if (/^(22|PH)/.test(sqlState(error))) throw error;
      this.#worker.warn(`could not store the progress of job ${this.row.id}: ${error}`);
    }
  }

  async complete(tx: Database, result: string | null): Promise<void> {
    const text = "SELECT pgherald.complete($1::text::bigint, $2::text::int, $3::text::jsonb)::text AS value";
    await columnAsWorker(tx, text, [this.row.id, this.row.attempt, result]).catch((error) => {
      throw refusesData(error) ? new GiveUp(`${BAD_RESULT}: ${error}`) : error;
    });
    this.state = "completing";
  }

  async findStep(name: string, tx?: Database): Promise<string | undefined> {
    if (this.state === "ended") throw new Suspended(`the job waits, so the step ${name} must not run yet`);
    if (this.#stepsInDoubt.has(name)) {
      const text = "SELECT value::text FROM pgherald.steps($1::text::bigint) WHERE name = $2::text";
      return (await this.#value(text, [this.row.id, name], tx)) ?? undefined;
    }
    this.#steps ??= this.#loadSteps();
    return (await this.#steps).get(name);
  }

  async #loadSteps(): Promise<Map<string, string>> {
    if (this.row.attempt === "1") return new Map();
    const rows = await this.#ask("SELECT name, value FROM pgherald.steps($1)", [this.row.id]);
    return new Map(rows.map((row) => [row.name as string, row.value ?? "null"]));
  }

  async saveStep(name: string, value: string, tx?: Database): Promise<string> {
    const text = "SELECT pgherald.save_step($1::text::bigint, $2::text::int, $3::text, $4::text::jsonb)::text AS value";
    if (tx) this.#stepsInDoubt.add(name);
    const saved = await this.#value(text, [this.row.id, this.row.attempt, name, value], tx).catch((error) => {
      throw refusesData(error) ? new GiveUp(`the value of the step ${name} cannot be stored: ${error}`) : error;
    });
    if (!tx) (await this.#steps)?.set(name, saved ?? "null");
    return saved ?? "null";
  }

  async sleep(name: string, ms: number): Promise<boolean> {
    const text = "SELECT pgherald.sleep($1, $2, $3, $4) AS value";
    const state = await this.#value(text, [this.row.id, this.row.attempt, name, `${ms} ms`]);
    if (state === "suspended") this.state = "ended";
    return state !== "suspended";
  }

  async awaitSignal(name: string, timeoutMs: number): Promise<{ state: string; payload: string | null }> {
    const timeout = timeoutMs === Number.POSITIVE_INFINITY ? null : `${timeoutMs} ms`;
    const text = "SELECT state, payload FROM pgherald.await_signal($1, $2, $3, $4)";
    const [row] = await this.#ask(text, [this.row.id, this.row.attempt, name, timeout]);
    if (row?.state === "suspended") this.state = "ended";
    return row as { state: string; payload: string | null };
  }

  async results(): Promise<{ id: string; status: string; result: string | null }[]> {
    const rows = await this.#ask("SELECT id, status, result FROM pgherald.results_of($1)", [this.row.id]);
    return rows as { id: string; status: string; result: string | null }[];
  }
}

/** Keeps the text to what Postgres stores. */
function describe(error: unknown): string {
  return inspect(error).slice(0, 8192).replaceAll("\0", "\uFFFD");
}

/** Returns text that every encoding of Postgres can hold. */
function escapeToASCII(text: string): string {
  return text.replace(/[\u0080-\uffff]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
