import { trace } from "@opentelemetry/api";
import pg from "pg";
import { Worker } from "pgherald";
import { tracing } from "pgherald/otel";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
const worker = new Worker(pool, { queues: { reports: 1 }, middleware: [tracing()] });
worker.handleTx("render", (job) => {
  trace.getTracer("reports").startSpan("render").end();
  if (job.attempt === 1) throw new Error("broken");
});
await worker.run();
