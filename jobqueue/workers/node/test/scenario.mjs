// The Node side of the scenarios in jobqueue/workers: scenario.mjs work|enqueue|tail DSN [ARGUMENT]
import { once } from "node:events";
import pg from "pg";
import { AheadError, enqueue, GiveUp, notify, PrunedError, publish, Release, subscribe, Worker } from "pgherald";

const [command, connectionString, argument] = process.argv.slice(2);
const pool = new pg.Pool({ connectionString });
const stop = new AbortController();
process.once("SIGTERM", () => stop.abort());

const commands = {
  async work() {
    const worker = new Worker(pool, { queues: { q: 4 }, leaseMs: Number(argument), shutdownTimeoutMs: 1000 });
    worker.handleTx("record", async (job, tx) => {
      await tx.query("INSERT INTO effects (name, attempt) VALUES ($1, $2)", [job.args.name, job.attempt]);
      if (job.args.wait) await tx.query("SELECT pg_advisory_xact_lock_shared(1)");
      if (job.attempt <= job.args.failures) throw new Error("it's\0broken");
      return job.args.how === "bad result" ? "\0" : { name: job.args.name };
    });
    worker.handle("linger", async (job) => {
      await job.progress({ attempt: job.attempt });
      if (!job.signal.aborted) await once(job.signal, "abort");
      console.log(`interrupted ${job.id}`);
      throw job.signal.reason;
    });
    worker.handle("end", (job) => {
      if (job.args.how === "give up") throw new GiveUp("no use €");
      if (job.args.how === "release" && job.attempt === 1) throw new Release(20);
      return job.args.how === "bad result" ? "\0" : job.key;
    });
    await worker.run(stop.signal);
  },

  async enqueue() {
    const tx = await pool.connect();
    for (const end of ["ROLLBACK", "COMMIT"]) {
      await tx.query("BEGIN");
      const runAt = new Date("2100-01-02T03:04:05Z");
      const job = { queue: "q", kind: "k", args: [end], key: "é'", priority: -1, maxAttempts: 3, runAt, uniqueKey: "u" };
      console.log(`enqueued ${await enqueue(tx, job)}`);
      await publish(tx, "a", end);
      await notify(tx, "b", end);
      await tx.query(end);
    }
    tx.release();
  },

  async tail() {
    try {
      const after = /^\d+$/.test(argument) ? Number(argument) : argument;
      const options = { signal: stop.signal, onStart: (cursor) => console.log(`cursor ${cursor}`) };
      for await (const { position, payload, cursor } of subscribe(pool, 'A "b', after, options)) {
        console.log(`cursor ${cursor}\nmessage ${position} ${payload.slice(0, 10)} ${payload.length}`);
      }
    } catch (error) {
      if (!(error instanceof PrunedError || error instanceof AheadError)) throw error;
      console.log(error instanceof PrunedError ? "pruned" : "ahead");
    }
  },
};
await commands[command]();
await pool.end();
