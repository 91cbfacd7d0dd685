import type pg from "pg";
import { Backoff, Bell, type Logger, Session } from "./connection.js";
import { column, type Database, sqlState } from "./database.js";

export interface Message {
  /** Counts from 1 in each channel, without holes. */
  position: number;
  payload: string;
  /** Resumes after this message. */
  cursor: string;
}

/** Retention has removed messages that the subscriber has not had. */
export class PrunedError extends Error {
  override name = "PrunedError";
}

/** The subscriber has had messages that the database has not: it was restored, or failed over. */
export class AheadError extends Error {
  override name = "AheadError";
}

/** pg_notify without the commit lock. The payload has at most 7,999 bytes, and is not kept. */
export async function notify(db: Database, channel: string, payload = ""): Promise<void> {
  await column(db, "SELECT pgherald.notify($1::text, $2::text)::text AS value", [channel, payload]);
}

/** Sends a message of at most 1 MiB, which is numbered and kept once the transaction has committed. */
export async function publish(db: Database, channel: string, payload: string): Promise<void> {
  await column(db, "SELECT pgherald.publish($1::text, $2::text)::text AS value", [channel, payload]);
}

export interface SubscribeOptions {
  /** Gets the first cursor, before any message. */
  onStart?: (cursor: string) => void | Promise<void>;
  signal?: AbortSignal;
  logger?: Logger;
}

// Beyond this many notifications, history serves.
const MAX_WAITING = 4096;
// Not supported, bad data, login refused, no such database, no such schema, no such function or no right to it.
const LASTING = /^(0A|22|28|3D|3F|42)/;
// Notified when the epoch or the sequencer has changed.
const EPOCH_CHANNEL = "pgherald_epoch";
const NAMED_STARTS = new Map([
  ["latest", -1],
  ["oldest", -2],
]);
// The first row has no payload.
const PAGE = "SELECT stem, sequencer, after, last, payload FROM pgherald._read_page($1, $2, $3)";

/** Where a subscription stands. It has a cursor from the first read on. */
interface Place {
  cursor: string | null;
  position: number;
}

/**
 * Yields each message after a cursor, a position, "latest" or "oldest", once and in order. It outlasts any outage, and
 * ends when the signal is aborted. It throws PrunedError, AheadError, or a refusal such as a missing grant.
 */
export async function* subscribe(
  pool: pg.Pool,
  channel: string,
  after: string | number,
  { onStart, signal = new AbortController().signal, logger = console }: SubscribeOptions = {},
): AsyncGenerator<Message, void> {
  if (typeof after !== "string" && !(Number.isSafeInteger(after) && after >= 0)) {
    throw new RangeError(`after must be a cursor, a position, "latest" or "oldest", got ${after}`);
  }
  if (channel === "" || Buffer.byteLength(channel) > 63 || channel.includes("\0")) {
    throw new RangeError("channel must be 1 to 63 bytes long, none of them zero");
  }
  const position = typeof after === "number" ? after : NAMED_STARTS.get(after);
  const place: Place = position === undefined ? { cursor: String(after), position: 0 } : { cursor: null, position };
  let started = false;
  for await (const event of followThroughOutages(pool, channel, place, signal, logger)) {
    if (signal.aborted) return;
    if (typeof event !== "string") yield event;
    else if (!started) await onStart?.(event);
    started = true;
  }
}

async function* followThroughOutages(
  pool: pg.Pool,
  channel: string,
  place: Place,
  signal: AbortSignal,
  logger: Logger,
): AsyncGenerator<Message | string, void> {
  const backoff = new Backoff();
  while (!signal.aborted) {
    try {
      yield* follow(pool, channel, place, signal);
    } catch (error) {
      if (signal.aborted) return;
      if (sqlState(error) === "PH003") throw new PrunedError((error as Error).message, { cause: error });
      if (sqlState(error) === "PH004") throw new AheadError((error as Error).message, { cause: error });
      if (LASTING.test(sqlState(error))) throw error;
      logger.warn(`pgherald: the subscriber of ${channel} will reconnect: ${error}`);
      await backoff.sleep(signal);
    }
  }
}

/** Works on one connection until that fails. Before each page of history it yields the cursor that it has checked. */
async function* follow(
  pool: pg.Pool,
  channel: string,
  place: Place,
  signal: AbortSignal,
): AsyncGenerator<Message | string, void> {
  const bell = new Bell();
  const session = new Session(pool, bell);
  const waiting: pg.Notification[] = [];
  let mustRead = true;
  let stem = ""; // of the cursors
  let sequencer = 0; // the only process whose notifications are believed
  session.client.on("notification", (notification) => {
    if (notification.channel === EPOCH_CHANNEL || waiting.length === MAX_WAITING) mustRead = true;
    else waiting.push(notification);
    bell.ring();
  });
  session.onLoss(() => {
    mustRead = true;
    bell.ring();
  });

  function moveTo(position: number): string {
    place.position = position;
    place.cursor = stem + position;
    return place.cursor;
  }

  function advance(payload: string): Message {
    const position = place.position + 1;
    return { position, payload, cursor: moveTo(position) };
  }

  async function* read(): AsyncGenerator<Message | string, void> {
    mustRead = false;
    waiting.length = 0; // the read covers them
    const [head, ...rows] = (await session.client.query(PAGE, [channel, place.cursor, place.position])).rows;
    stem = head.stem;
    sequencer = Number(head.sequencer);
    yield moveTo(Number(head.after));
    for (const row of rows) yield advance(row.payload);
    mustRead ||= place.position < Number(head.last);
  }

  const interrupt = (): void => {
    bell.ring();
    void session.close(); // a query may be waiting for a silent server
  };
  signal.addEventListener("abort", interrupt);
  try {
    await session.open([EPOCH_CHANNEL, channel]);
    while (!signal.aborted) {
      session.throwIfFailed();
      if (mustRead) {
        yield* read();
        continue;
      }
      const notification = waiting.shift();
      if (notification === undefined) {
        await bell.wait();
        continue;
      }
      const [, announced = 0, payload] = /^(\d+)(?: (.*))?$/s.exec(notification.payload ?? "") ?? [];
      const isNext = Number(announced) === place.position + 1;
      if (notification.processId === sequencer && isNext && payload !== undefined) yield advance(payload);
      else mustRead = Number(announced) > place.position;
    }
  } finally {
    signal.removeEventListener("abort", interrupt);
    await session.close();
  }
}
