export {
  AheadError,
  type Message,
  notify,
  PrunedError,
  publish,
  type SubscribeOptions,
  subscribe,
} from "./channels.js";
export type { Logger } from "./connection.js";
export type { Database, Queryable } from "./database.js";
export { Client, enqueue, enqueueMany, type JobSpec, signal } from "./enqueue.js";
export { GiveUp, type Job, type Predecessor, Release, type Signal, Suspended } from "./job.js";
export type { Middleware } from "./middleware.js";
export { Worker, type WorkerOptions } from "./worker.js";
