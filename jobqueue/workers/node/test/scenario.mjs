// The Node side of the scenarios in jobqueue/workers: scenario.mjs work|enqueue|tail|helpers DSN [ARGUMENT]
import assert from "node:assert/strict";
import { once } from "node:events";
import pg from "pg";
import { AheadError, Client, enqueue, GiveUp, notify, PrunedError, publish, Release, signal, subscribe, Worker } from "pgherald";
import * as testing from "pgherald/testing";

// As applications and ORMs do, for the whole process: int8, int4, timestamptz and jsonb.
for (const type of [20, 23, 1184, 3802]) pg.types.setTypeParser(type, (text) => ({ text }));

const [command, connectionString, argument] = process.argv.slice(2);
const pool = new pg.Pool({ connectionString });
const stop = new AbortController();
process.once("SIGTERM", () => stop.abort());

async function effect(db, name, job) {
  await db.query("INSERT INTO effects (name, attempt) VALUES ($1, $2)", [name, job.attempt]);
  return job.attempt;
}

async function transact(job, work, end = "COMMIT") {
  const tx = await pool.connect();
  try {
    await tx.query("BEGIN");
    if (job.args.role) await tx.query(`SET LOCAL ROLE ${job.args.role}`);
    return await work(tx);
  } finally {
    await tx.query(end);
    tx.release();
  }
}

const announce = (name) => ({
  async handle(job, next) {
    console.log(`${name} ${job.id} began`);
    try {
      await next();
      console.log(`${name} ${job.id} returned`);
    } catch (error) {
      console.log(`${name} ${job.id} threw`);
      throw error;
    }
  },
});

const handlers = {
  async linger(job) {
    await job.progress({ attempt: job.attempt });
    if (!job.signal.aborted) await once(job.signal, "abort");
    console.log(`interrupted ${job.id}`);
    throw job.signal.reason;
  },

  end(job) {
    if (job.args.how === "give up") throw new GiveUp("no use €");
    if (job.args.how === "release" && job.attempt === 1) throw new Release(20);
    return job.args.how === "bad result" ? "\0" : job.key;
  },

  echo: (job) => job.args,

  async describe(job) {
    const results = (await job.results()).map(({ id, status, result }) => [Number(id), status, result]);
    return { key: job.key, tenant: job.tenant, meta: job.meta, left: job.attemptsLeft, created: job.createdAt / 1000, results };
  },

  signalled: async (job) => [await job.step("ë", () => "ë"), (await job.awaitSignal(job.args.name, 3_600_000)).payload],

  async flow(job) {
    const a = await job.step("a", () => effect(pool, "a", job));
    const stepB = (tx) => job.stepTx(tx, "b", () => effect(tx, "b", job));
    await transact(job, stepB, "ROLLBACK");
    if (job.attempt === 1) throw new Error("broken");
    await transact(job, stepB);
    const b = await transact(job, stepB);
    await job.sleep("nap", 50).catch(() => job.step("too early", () => effect(pool, "too early", job)));
    const { timedOut, payload } = await job.awaitSignal(job.args.name, job.args.timeout);
    return { a, b, payload, timed_out: timedOut };
  },

  locked: (job) => transact(job, (tx) => job.stepTx(tx, "a", () => 1).then(() => job.sleep("nap", 1000))),

  nested: (job) => transact(job, (tx) => job.stepTx(tx, "outer", () => job.step("inner", () => effect(tx, job.args.name, job)))),

  async own(job) {
    const work = async (tx) => {
      await job.stepTx(tx, "effect", () => effect(tx, job.args.name, job));
      await job.complete(tx, job.args.name);
    };
    await transact(job, work, job.args.how === "roll back" ? "ROLLBACK" : "COMMIT");
  },
};

function newWorker(leaseMs) {
  const middleware = [announce("outer"), announce("inner")];
  const worker = new Worker(pool, { queues: { q: 4 }, leaseMs, shutdownTimeoutMs: 1000, middleware });
  for (const [kind, handler] of Object.entries(handlers)) worker.handle(kind, handler);
  return worker.handleTx("record", async (job, tx) => {
    if (job.args.role) await tx.query(`SET LOCAL ROLE ${job.args.role}`);
    const write = () => effect(tx, job.args.name, job);
    await (job.args.how === "step" ? job.step("inner", write) : write());
    if (job.args.how === "await") await job.awaitSignal(job.args.name, 3_600_000);
    if (job.args.wait) await tx.query("SELECT pg_advisory_xact_lock_shared(1)");
    if (job.attempt <= job.args.failures) throw new Error("it's\0broken");
    return job.args.how === "bad result" ? "\0" : { name: job.args.name };
  });
}

const commands = {
  work: () => newWorker(Number(argument)).run(stop.signal),

  async enqueue() {
    const stamp = {
      enqueue(jobs, next) {
        for (const job of jobs) job.meta = { by: "middleware" };
        return next();
      },
    };
    const client = new Client({ middleware: [stamp] });
    const tx = await pool.connect();
    for (const end of ["ROLLBACK", "COMMIT"]) {
      await tx.query("BEGIN");
      const runAt = new Date("2100-01-02T03:04:05Z");
      const options = { key: "é'", priority: -1, maxAttempts: 3, runAt, uniqueKey: "u", tenant: "€", ifFailed: "run" };
      console.log(`enqueued ${await client.enqueue(tx, { queue: "q", kind: "k", args: [end, "Zoë", 2n ** 62n + 1n], ...options })}`);
      await publish(tx, "a", `${end} é`);
      await notify(tx, "b", end);
      await signal(tx, "é", `${end} €`);
      await tx.query(end);
    }
    tx.release();
  },

  async helpers() {
    const worker = newWorker().handle("parent", () => enqueue(pool, { queue: "q", kind: "echo", args: { v: 1, w: 2 } }));
    await enqueue(pool, { queue: "q", kind: "parent" });
    await testing.requireNotEnqueued(pool, { kind: "echo" });
    await assert.rejects(testing.requireEnqueued(pool, { kind: "echo" }), /no job matches.*parent in q/s);
    await testing.drain(pool, worker);
    assert.deepEqual((await testing.requireEnqueued(pool, { args: { v: 1 } })).result, { v: 1, w: 2 });
    await assert.rejects(testing.requireEnqueued(pool, { queue: "q" }), /more than one/);
    await assert.rejects(testing.requireNotEnqueued(pool, { kind: "echo" }), /jobs match/);
    await enqueue(pool, { queue: "q", kind: "end", args: { how: "give up" } });
    await assert.rejects(testing.drain(pool, worker), /no use/);
    await testing.drain(pool, worker);

    const options = { steps: { ë: "saved" }, signals: { s: 5 } };
    assert.deepEqual(await testing.run(handlers.signalled, { name: "s" }, options), ["saved", 5]);
    assert.deepEqual(await testing.run(handlers.signalled, { name: "s" }), ["ë", null]);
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
