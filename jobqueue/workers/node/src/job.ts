/** One attempt at a job. */
export interface Job<Args = unknown> {
  /** A string, since it has 64 bits. */
  readonly id: string;
  /** Starts at 1 and rises with every claim. */
  readonly attempt: number;
  readonly maxAttempts: number;
  readonly queue: string;
  readonly kind: string;
  readonly key: string | null;
  readonly priority: number;
  readonly createdAt: Date;
  readonly args: Args;
  /** Aborted when the job is cancelled, its lease is lost, its timeout has passed, or shutdown will wait no longer. */
  readonly signal: AbortSignal;
  /** Stores JSON that pgherald.jobs shows at once, outside the handler's transaction. */
  progress(value: unknown): Promise<void>;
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
