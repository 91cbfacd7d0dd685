// A pgherald worker that needs only node-postgres: node worker.mjs DSN QUEUE
//
// Each job's effects and its completion are one transaction, so they happen once.
// Run it under a supervisor: it exits when its connection is lost.
import { once } from "node:events";
import pg from "pg";

/** @typedef {{id: string, attempt: number, kind: string, args: any}} Job */

/** @type {(client: pg.Client, job: Job) => Promise<void>} */
async function handle(client, job) {
  if (job.kind !== "greet") throw new Error(`no handler for the kind ${job.kind}`);
  await client.query("INSERT INTO greetings (name) VALUES ($1)", [job.args.name]);
}

/** @type {(client: pg.Client, queue: string) => Promise<boolean>} */
async function workOne(client, queue) {
  // One message, so one transaction, which needs this level whatever the database's default.
  const [, claimed] = await client.query(
    `SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT * FROM pgherald.claim(${client.escapeLiteral(queue)}, 1)`,
  );
  /** @type {Job | undefined} */
  const job = claimed.rows[0];
  if (!job) return false;
  try {
    await client.query("BEGIN");
    await handle(client, job);
    await client.query("SELECT pgherald.complete($1, $2)", [job.id, job.attempt]);
    await client.query("COMMIT");
  } catch (error) {
    await client.query("ROLLBACK");
    await client.query("SELECT pgherald.fail($1, $2, $3)", [job.id, job.attempt, String(error)]).catch((refusal) => {
      if (refusal.code !== "PH001") throw refusal; // cancelled or taken over: no longer ours
    });
  }
  return true;
}

const [dsn, queue] = process.argv.slice(2);
if (!queue) throw new Error("usage: node worker.mjs DSN QUEUE");
const client = new pg.Client(dsn);
let rung = false;
client.on("notification", () => (rung = true));
await client.connect();
await client.query(`LISTEN ${client.escapeIdentifier(`pgherald_jobs_${queue}`)}`);
for (;;) {
  rung = false;
  // A ring during the claim may be for a newer job.
  if (!(await workOne(client, queue)) && !rung) await once(client, "notification");
}
