import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import pg from "pg";

export interface Logger {
  warn(message: string): void;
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

/** Waits for work, but no longer than ms. Resolves to whether it has ended. */
export async function endsWithin(ms: number, work: Promise<unknown>): Promise<boolean> {
  const ended = new AbortController();
  const end = (): void => ended.abort();
  work.then(end, end);
  await sleep(ms, ended.signal);
  return ended.signal.aborted;
}

// A server that is there closes its side at once.
const GOODBYE_MS = 1000;
// The codes of the warnings by which pgherald, with on_loss = "warn", tells that notifications were lost.
const LOSSES = ["08006", "54000"];

/** A connection with the pool's settings but outside it, so that busy handlers cannot starve its user. */
export class Session {
  /** Its columns come as text, whatever parsers the application has given to node-postgres. */
  readonly client: pg.Client;
  #failure: Error | undefined;
  #loggedIn = false;

  /** The bell rings when the connection fails. The suffix is added to its application_name. */
  constructor(pool: pg.Pool, bell?: Bell, suffix = "") {
    this.client = new pg.Client({
      // With these a connection to a host that has vanished fails.
      connectionTimeoutMillis: 10_000,
      query_timeout: 30_000,
      keepAlive: true,
      keepAliveInitialDelayMillis: 10_000,
      ...pool.options,
      password: pool.options.password, // the pool hides it from a copy
      types: { getTypeParser: () => String },
    });
    // A connection string and pg.defaults would override these if they were given above.
    const client = this.client as unknown as { binary: boolean; connectionParameters: pg.ClientConfig };
    const parameters = client.connectionParameters;
    client.binary = false;
    parameters.application_name =
      `${parameters.application_name || parameters.fallback_application_name || ""} ${suffix}`.trim();
    this.client.on("error", (error) => {
      this.#failure ??= error;
      bell?.ring();
    });
  }

  get failed(): boolean {
    return this.#failure !== undefined;
  }

  async open(channels: string[] = []): Promise<void> {
    await this.client.connect();
    this.#loggedIn = true;
    // A claim needs this level, whatever the database's default.
    await this.client.query("SET default_transaction_isolation = 'read committed'");
    for (const channel of channels) await this.client.query(`LISTEN ${this.client.escapeIdentifier(channel)}`);
  }

  /** Calls lost whenever pgherald tells that notifications may have been lost. */
  onLoss(lost: () => void): void {
    this.client.on("notice", ({ code = "" }) => LOSSES.includes(code) && lost());
  }

  throwIfFailed(): void {
    if (this.#failure) throw this.#failure;
  }

  /** Fails whatever waits on the connection, a login too. Resolves to false if the server has not answered. */
  async close(): Promise<boolean> {
    const answered = this.#loggedIn && (await endsWithin(GOODBYE_MS, this.client.end()));
    socketOf(this.client)?.destroy(new Error("the connection was given up"));
    return answered;
  }
}

/** Client.end waits for the server to close its side, for ever if that is silent. Destroying the socket does not. */
export function socketOf(client: pg.ClientBase): Duplex | undefined {
  return (client as pg.Client).connection?.stream;
}
