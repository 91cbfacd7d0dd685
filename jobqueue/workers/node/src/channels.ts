import type pg from "pg";
import { Backoff, Bell, type Logger, type Queryable, Session, sqlState } from "./connection.js";

export interface Message {
  /** Counts from 1 in each channel, without holes. */
  position: number;
  payload: string;
}

/** Retention has removed messages that the subscriber has not had. */
export class PrunedError extends Error {
  override name = "PrunedError";
}

/** The position is beyond the channel's last, as after a restore from a backup. */
export class AheadError extends Error {
  override name = "AheadError";
}

/** pg_notify without the commit lock. The payload has at most 7,999 bytes, and is not kept. */
export async function notify(db: Queryable, channel: string, payload = ""): Promise<void> {
  await db.query("SELECT pgherald.notify($1, $2)", [channel, payload]);
}

/** Sends a message of at most 1 MiB, which is numbered and kept once the transaction has committed. */
export async function publish(db: Queryable, channel: string, payload: string): Promise<void> {
  await db.query("SELECT pgherald.publish($1, $2)", [channel, payload]);
}

// Beyond this many notifications the oldest are dropped, which shows as a gap that history fills.
const MAX_WAITING = 4096;
// Not supported, bad data, login refused, no such database, no such schema, no such function or no right to it.
const LASTING = /^(0A|22|28|3D|3F|42)/;
// The right to read history is checked now, and not at the first gap: Postgres does that even for a call that is never made.
const LAST =
  "SELECT pgherald.last_position($1)::text AS last, (SELECT pos FROM pgherald.history($1) WHERE (SELECT false))";
const PAGE = `SELECT pos::text AS position, payload FROM (
    SELECT pos, payload, sum(octet_length(payload)) OVER (ORDER BY pos ROWS UNBOUNDED PRECEDING) AS bytes
    FROM pgherald.history($1, $2)) sized
  WHERE bytes <= 4194304 ORDER BY pos`;

/**
 * Yields each message after the given position, once and in order; 0 is the channel's beginning. It outlasts any
 * outage, and ends when the signal is aborted. It throws PrunedError, AheadError, or a refusal such as a missing grant.
 */
export async function* subscribe(
  pool: pg.Pool,
  channel: string,
  after: number | "latest" | "oldest",
  { signal = new AbortController().signal, logger = console }: { signal?: AbortSignal; logger?: Logger } = {},
): AsyncGenerator<Message, void> {
  if (after !== "latest" && after !== "oldest" && !(Number.isSafeInteger(after) && after >= 0)) {
    throw new RangeError(`after must be a position, "latest" or "oldest", got ${after}`);
  }
  if (channel === "" || Buffer.byteLength(channel) > 63 || channel.includes("\0")) {
    throw new RangeError("channel must be 1 to 63 bytes long, none of them zero");
  }
  const cursor = { after };
  const backoff = new Backoff();
  while (!signal.aborted) {
    try {
      for await (const message of follow(pool, channel, cursor, signal)) {
        if (signal.aborted) return;
        cursor.after = message.position;
        yield message;
      }
    } catch (error) {
      if (sqlState(error) === "PH003") throw new PrunedError((error as Error).message, { cause: error });
      if (error instanceof AheadError || LASTING.test(sqlState(error))) throw error;
      logger.warn(`pgherald: the subscriber of ${channel} will reconnect: ${error}`);
      await backoff.sleep(signal);
    }
  }
}

/** Works on one connection until that fails. The caller moves the cursor at each message. */
async function* follow(
  pool: pg.Pool,
  channel: string,
  cursor: { after: number | "latest" | "oldest" },
  signal: AbortSignal,
): AsyncGenerator<Message, void> {
  const bell = new Bell();
  const session = new Session(pool, bell);
  const waiting: string[] = [];
  let mayHaveLost = true;
  session.client.on("notification", ({ payload = "" }) => {
    if (/^\d+( |$)/.test(payload) && waiting.push(payload) > MAX_WAITING) waiting.shift();
    bell.ring();
  });
  // With on_loss = "warn", pgherald tells of a loss by a warning.
  session.client.on("notice", () => {
    mayHaveLost = true;
    bell.ring();
  });
  const position = (): number => (typeof cursor.after === "number" ? cursor.after : 0);

  async function* readUntil(goal: number): AsyncGenerator<Message, void> {
    while (position() < goal) {
      const { rows } = await session.client.query(PAGE, [channel, cursor.after === "oldest" ? null : cursor.after]);
      if (rows.length === 0) return;
      for (const row of rows) yield { position: Number(row.position), payload: row.payload };
    }
  }

  signal.addEventListener("abort", bell.ring);
  try {
    await session.open([channel]);
    while (!signal.aborted) {
      session.throwIfFailed();
      if (mayHaveLost) {
        mayHaveLost = false;
        const last = Number((await session.client.query(LAST, [channel])).rows[0].last);
        if (position() > last) throw new AheadError(`the channel ${channel} is at ${last}, not ${position()}`);
        if (cursor.after !== "latest") yield* readUntil(last);
        if (typeof cursor.after !== "number") cursor.after = last;
      }
      const notification = waiting.shift();
      if (notification === undefined) {
        await bell.wait();
        continue;
      }
      const announced = Number.parseInt(notification, 10);
      const space = notification.indexOf(" ");
      if (space > 0 && announced === position() + 1)
        yield { position: announced, payload: notification.slice(space + 1) };
      else yield* readUntil(announced);
    }
  } finally {
    signal.removeEventListener("abort", bell.ring);
    await session.close();
  }
}
