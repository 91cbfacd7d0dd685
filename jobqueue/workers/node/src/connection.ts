import { setTimeout } from "node:timers/promises";
import pg from "pg";

/** A pool, or a client, which may be in a transaction. */
export interface Queryable {
  query(text: string, values: unknown[]): Promise<{ rows: pg.QueryResultRow[] }>;
}

export interface Logger {
  warn(message: string): void;
}

export function sqlState(error: unknown): string {
  return error instanceof Error && "severity" in error && "code" in error ? String(error.code) : "";
}

/** Waits, or stops waiting once the signal is aborted. */
export async function sleep(ms: number, signal: AbortSignal): Promise<void> {
  await setTimeout(ms, undefined, { signal }).catch(() => {});
}

/** Spaces out retries, from 50 ms to 2 s, and starts over after a quiet spell. */
export class Backoff {
  #delay = 0;
  #last = 0;

  async sleep(signal: AbortSignal): Promise<void> {
    this.#delay = performance.now() - this.#last > 7000 ? 50 : Math.min(Math.max(2 * this.#delay, 50), 2000);
    this.#last = performance.now();
    await sleep((this.#delay * (1 + Math.random())) / 2, signal);
  }
}

/** Wakes one waiter, now or at its next wait. */
export class Bell {
  #rung = false;
  #wake = (): void => {};

  readonly ring = (): void => {
    this.#rung = true;
    this.#wake();
  };

  async wait(): Promise<void> {
    if (!this.#rung) {
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
      });
    }
    this.#rung = false;
  }
}

/** Adds the limits with which a connection to a host that has vanished fails. */
export function settingsOf(pool: pg.Pool): pg.PoolConfig {
  return {
    connectionTimeoutMillis: 10_000,
    query_timeout: 30_000,
    keepAlive: true,
    keepAliveInitialDelayMillis: 10_000,
    ...pool.options,
    password: pool.options.password, // the pool hides it from a copy
  };
}

/** A connection with the pool's settings but outside it, so that busy handlers cannot starve its user. */
export class Session {
  readonly client: pg.Client;
  #failure: Error | undefined;

  /** The bell rings when the connection fails. */
  constructor(pool: pg.Pool, bell?: Bell) {
    this.client = new pg.Client(settingsOf(pool));
    this.client.on("error", (error) => {
      this.#failure ??= error;
      bell?.ring();
    });
  }

  async open(channels: string[] = []): Promise<void> {
    await this.client.connect();
    // A claim needs this level, whatever the database's default.
    await this.client.query("SET default_transaction_isolation = 'read committed'");
    for (const channel of channels) await this.client.query(`LISTEN ${this.client.escapeIdentifier(channel)}`);
  }

  throwIfFailed(): void {
    if (this.#failure) throw this.#failure;
  }

  async close(): Promise<void> {
    await this.client.end().catch(() => {});
  }
}
