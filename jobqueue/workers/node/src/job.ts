import type { Database } from "./database.js";

/** One attempt at a job. */
export interface Job<Args = unknown> {
  /** A string, since it has 64 bits. */
  readonly id: string;
  /** Starts at 1 and rises with every claim, so also after a wait or a release. */
  readonly attempt: number;
  readonly maxAttempts: number;
  /** How many attempts follow if this one fails. At 0 it is the last. */
  readonly attemptsLeft: number;
  readonly queue: string;
  readonly kind: string;
  readonly key: string | null;
  readonly tenant: string | null;
  readonly priority: number;
  readonly createdAt: Date;
  /** An integer beyond 2^53 comes as a bigint. */
  readonly args: Args;
  readonly meta: Record<string, unknown>;
  /** Aborted when the job is cancelled, its lease is lost, its timeout has passed, or shutdown will wait no longer. */
  readonly signal: AbortSignal;
  /** Stores JSON that pgherald.jobs shows at once, outside the handler's transaction. */
  progress(value: unknown): Promise<void>;
  /** Completes the job in your transaction, whose effects then happen exactly once. Commit before the handler returns. */
  complete(tx: Database, result?: unknown): Promise<void>;
  /**
   * Calls work unless an attempt has saved this step, and saves its value as JSON at once. Returns the saved value.
   * It throws inside handleTx or the work of a stepTx, since a rollback would undo the work and leave the step.
   */
  step<Value>(name: string, work: () => Value | PromiseLike<Value>): Promise<Value>;
  /** Like step, and saves the value in your transaction, so that what work does there happens exactly once. */
  stepTx<Value>(tx: Database, name: string, work: () => Value | PromiseLike<Value>): Promise<Value>;
  /** Ends the attempt by throwing Suspended, unless the time has passed since an attempt first came here. */
  sleep(name: string, ms: number): Promise<void>;
  /** Returns the signal of that name, or that it timed out. Until one of them is so, it ends the attempt by throwing Suspended. */
  awaitSignal<Payload = unknown>(name: string, timeoutMs: number): Promise<Signal<Payload>>;
  /** Tells how the jobs of `after` ended. */
  results(): Promise<Predecessor[]>;
}

export type Signal<Payload = unknown> = { timedOut: false; payload: Payload } | { timedOut: true; payload: null };

export interface Predecessor {
  id: string;
  status: string;
  result: unknown;
}

/** Throw it to fail the job now, whatever attempts it has left. */
export class GiveUp extends Error {
  override name = "GiveUp";
}

/** Throw it to put the job back. It keeps its place in its key, and the attempt does not count. */
export class Release extends Error {
  override name = "Release";

  constructor(readonly delayMs = 0) {
    super(`released for ${delayMs} ms`);
  }
}

/** Unwinds a handler whose job now waits without a worker. Let it pass: the handler runs again when the wait is over. */
export class Suspended extends Error {
  override name = "Suspended";
}
