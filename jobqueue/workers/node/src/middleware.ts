import type { JobSpec } from "./enqueue.js";
import type { Job } from "./job.js";

/** Code around enqueueing, for a Client, and around handlers, for a Worker. Each method awaits next once. */
export interface Middleware {
  /** May change the jobs before it calls next, which adds them. */
  enqueue?(jobs: JobSpec[], next: () => Promise<void>): Promise<void>;
  /** next runs the handler, with its transaction if it has one, and throws what the handler throws. */
  handle?(job: Job, next: () => Promise<void>): Promise<void>;
}

type Layer<Subject> = (subject: Subject, next: () => Promise<void>) => Promise<void>;

/** Runs core inside the layers, of which the first is the outermost. */
export async function around<Subject>(
  layers: (Layer<Subject> | undefined)[],
  subject: Subject,
  core: () => Promise<void>,
): Promise<void> {
  const [outer, ...inner] = layers.filter((layer) => layer !== undefined);
  if (!outer) return core();
  let rest: Promise<void> | undefined;
  let restEnded = false;
  await outer(subject, () => {
    restEnded = false;
    rest = around(inner, subject, core).finally(() => {
      restEnded = true;
    });
    return rest;
  });
  // A layer that forgets to await must not complete a job whose handler is still running.
  if (!restEnded) await rest;
}
