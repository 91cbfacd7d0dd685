export {
  AheadError,
  type Message,
  notify,
  PrunedError,
  publish,
  type SubscribeOptions,
  subscribe,
} from "./channels.js";
export type { Logger, Queryable } from "./connection.js";
export { enqueue, enqueueMany, type JobSpec } from "./enqueue.js";
export { GiveUp, type Job, Release } from "./job.js";
export { Worker, type WorkerOptions } from "./worker.js";
