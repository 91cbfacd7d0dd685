import { AsyncLocalStorage } from "node:async_hooks";
import type { Database } from "./database.js";
import { GiveUp, type Job, type Predecessor, type Signal, Suspended } from "./job.js";
import { parseJSON, toJSON } from "./json.js";

/** Where a job's methods keep what they are given: the database, or a test's memory. Values are the text of JSON. */
export interface Store {
  /** The handler is one of handleTx. */
  readonly transactional?: boolean;
  progress(value: string | null): Promise<void>;
  complete(tx: Database, result: string | null): Promise<void>;
  findStep(name: string, tx?: Database): Promise<string | undefined>;
  saveStep(name: string, value: string, tx?: Database): Promise<string>;
  /** Resolves to whether the time has passed. If not, the attempt has ended. */
  sleep(name: string, ms: number): Promise<boolean>;
  awaitSignal(name: string, timeoutMs: number): Promise<{ state: string; payload: string | null }>;
  results(): Promise<{ id: string; status: string; result: string | null }[]>;
}

export type JobMethods = Pick<Job, "progress" | "complete" | "step" | "stepTx" | "sleep" | "awaitSignal" | "results">;

export const BAD_RESULT = "the handler succeeded, but its result cannot be stored";

// The job in the work of whose stepTx the caller is. Steps that merely run beside that work see none.
const insideStepTx = new AsyncLocalStorage<Store>();

export function jobMethods(store: Store): JobMethods {
  async function step<Value>(name: string, work: () => Value | PromiseLike<Value>, tx?: Database): Promise<Value> {
    let saved = await store.findStep(name, tx);
    if (saved === undefined) {
      const value = encode(`the value of the step ${name} cannot be stored`, await work());
      saved = await store.saveStep(name, value ?? "null", tx);
    }
    return decode(`the step ${name}`, saved) as Value;
  }

  return {
    progress: async (value) => store.progress(toJSON(value)),
    complete: async (tx, result) => store.complete(tx, encode(BAD_RESULT, result)),
    stepTx: (tx, name, work) => step(name, () => insideStepTx.run(store, async () => work()), tx),

    async step(name, work) {
      if (store.transactional || insideStepTx.getStore() === store) {
        const cause = "whose rollback would undo its work and leave it saved";
        throw new Error(`the step ${name} cannot run inside handleTx or stepTx, ${cause}: use stepTx, or handle`);
      }
      return step(name, work);
    },

    async sleep(name, ms) {
      if (!(await store.sleep(name, ms))) throw new Suspended(`the job sleeps in the step ${name}`);
    },

    async awaitSignal<Payload>(name: string, timeoutMs: number): Promise<Signal<Payload>> {
      const { state, payload } = await store.awaitSignal(name, timeoutMs);
      if (state === "suspended") throw new Suspended(`the job awaits the signal ${name}`);
      if (state === "timed_out") return { timedOut: true, payload: null };
      return { timedOut: false, payload: decode(`the signal ${name}`, payload) as Payload };
    },

    async results(): Promise<Predecessor[]> {
      const rows = await store.results();
      return rows.map(({ id, status, result }) => ({ id, status, result: decode(`the result of job ${id}`, result) }));
    },
  };
}

/** Gives up, since running the handler again would only repeat its effects. */
export function encode(complaint: string, value: unknown): string | null {
  try {
    return toJSON(value);
  } catch (error) {
    throw new GiveUp(`${complaint}: ${error}`);
  }
}

/** Gives up, since another attempt would read the same text. */
export function decode(what: string, text: string | null): unknown {
  try {
    return parseJSON(text ?? "null");
  } catch (error) {
    throw new GiveUp(`cannot decode ${what}: ${error}`);
  }
}
