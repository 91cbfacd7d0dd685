import type pg from "pg";
import { type Bell, Session } from "./connection.js";
import { sqlState } from "./database.js";

// pgherald finds a backend for a client whose application_name ends like this, however full the pool is.
const WORKER = "pgherald-worker";
const MAX_SHARED = 8;
// After these the connection is as good as before: bad data, a limit, a lock timeout, or one of the schema's own.
const HARMLESS = /^(22|54|55P03|PH)/;

export type Row = Record<string, string | null>;

/** A worker's own connections, which run only short statements. Handlers cannot use them up. */
export class Lane {
  readonly #pool: pg.Pool;
  readonly #all = new Set<Session>();
  readonly #idle: Session[] = [];
  readonly #waiting: (() => void)[] = []; // a few for each running attempt
  #busy = 0;
  #closed = false;

  constructor(pool: pg.Pool) {
    this.#pool = pool;
  }

  /** Lends work a new session, not yet open, for itself. */
  async withSession(bell: Bell | undefined, work: (session: Session) => Promise<void>): Promise<void> {
    const session = this.#add(bell);
    try {
      await work(session);
    } finally {
      void this.#drop(session);
    }
  }

  /** Runs a statement on one of the shared connections. */
  async query(text: string, values: unknown[]): Promise<Row[]> {
    if (this.#busy < MAX_SHARED) this.#busy++;
    else await new Promise<void>((resolve) => this.#waiting.push(resolve));
    try {
      return await this.#queryNow(text, values);
    } finally {
      const next = this.#waiting.shift();
      if (next) next();
      else this.#busy--;
    }
  }

  async #queryNow(text: string, values: unknown[]): Promise<Row[]> {
    while (this.#idle.at(-1)?.failed) void this.#drop(this.#idle.pop() as Session);
    const reused = this.#idle.pop();
    const session = reused ?? this.#add();
    let reusable = false;
    try {
      if (!reused) {
        await session.open();
        // A job that an open transaction has locked must not keep a backend from the heartbeats.
        await session.client.query("SET lock_timeout = '200ms'");
      }
      const { rows } = await session.client.query(text, values);
      reusable = true;
      return rows;
    } catch (error) {
      reusable = HARMLESS.test(sqlState(error)); // otherwise it may lead to a standby, for one
      throw error;
    } finally {
      if (reusable) this.#idle.push(session);
      else void this.#drop(session);
    }
  }

  /** Fails whatever still runs. Resolves to whether the server took note. */
  async close(): Promise<boolean> {
    this.#closed = true;
    const answers = await Promise.all([...this.#all].map((session) => this.#drop(session)));
    return answers.every(Boolean);
  }

  #add(bell?: Bell): Session {
    if (this.#closed) throw new Error("the worker has stopped");
    const session = new Session(this.#pool, bell, WORKER);
    this.#all.add(session);
    return session;
  }

  async #drop(session: Session): Promise<boolean> {
    const answered = await session.close();
    this.#all.delete(session);
    return answered;
  }
}
