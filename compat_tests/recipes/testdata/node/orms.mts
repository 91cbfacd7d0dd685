// Does the same through each ORM, in a transaction that rolls back and in one that commits. Its types are checked too.
import assert from "node:assert/strict";
import { PrismaPg } from "@prisma/adapter-pg";
import { PrismaClient } from "@prisma/client";
import { eq } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import { boolean, pgTable, serial } from "drizzle-orm/pg-core";
import knex from "knex";
import { type Generated, Kysely, PostgresDialect } from "kysely";
import pg from "pg";
import { type Database, enqueue, publish, signal, Worker } from "pgherald";

const connectionString = process.env.DATABASE_URL;
const pool = new pg.Pool({ connectionString });
const prisma = new PrismaClient({ adapter: new PrismaPg({ connectionString }) });
const orders = pgTable("orders", { id: serial().primaryKey(), confirmed: boolean().notNull().default(false) });
const kysely = new Kysely<{ orders: { id: Generated<number>; confirmed: boolean } }>({ dialect: new PostgresDialect({ pool }) });
const builder = knex({ client: "pg", connection: connectionString });

type Work = (tx: Database, place: () => Promise<number>, confirm: (id: number) => Promise<unknown>) => Promise<void>;

const libraries: Record<string, (work: Work) => Promise<void>> = {
  prisma: (work) =>
    prisma.$transaction((tx) =>
      work(
        tx,
        async () => (await tx.order.create({ data: {} })).id,
        (id) => tx.order.update({ where: { id }, data: { confirmed: true } }),
      ),
    ),
  drizzle: (work) =>
    drizzle(pool).transaction((tx) =>
      work(
        tx,
        async () => (await tx.insert(orders).values({}).returning())[0].id,
        (id) => tx.update(orders).set({ confirmed: true }).where(eq(orders.id, id)).returning(),
      ),
    ),
  kysely: (work) =>
    kysely.transaction().execute((tx) =>
      work(
        tx,
        async () => (await tx.insertInto("orders").defaultValues().returning("id").executeTakeFirstOrThrow()).id,
        (id) => tx.updateTable("orders").set({ confirmed: true }).where("id", "=", id).returningAll().execute(),
      ),
    ),
  knex: (work) =>
    builder.transaction((tx) =>
      work(
        tx,
        async () => (await tx("orders").insert({ confirmed: false }).returning("id"))[0].id,
        (id) => tx("orders").where({ id }).update({ confirmed: true }),
      ),
    ),
};

const warnings: string[] = [];
const worker = new Worker(pool, { queues: { orms: 2 }, logger: { warn: (line) => warnings.push(line) } });
for (const [name, transact] of Object.entries(libraries)) {
  const send: Work = async (tx, place) => {
    await enqueue(tx, { queue: "orms", kind: name, args: { order: await place(), text: "$1 ? 100% é'" } });
    await enqueue(tx, { queue: "orms", kind: name });
    await publish(tx, "orders", name);
    assert.equal(await signal(tx, name), true);
  };
  const undone = transact(async (...given) => {
    await send(...given);
    throw new Error("undone");
  });
  await assert.rejects(undone, /^Error: undone$/);
  await transact(send);
  assert.equal(await signal(pool, name), false);

  worker.handle<{ order?: number }>(name, (job) =>
    transact(async (tx, _, confirm) => {
      const { order } = job.args;
      if (!order) return job.complete(tx, "\0");
      await job.stepTx(tx, "confirm", () => confirm(order));
      await job.stepTx(tx, "confirm", () => assert.fail("a saved step ran again"));
      await job.complete(tx, job.args);
      if (job.attempt === 1) throw new Error("undone");
    }),
  );
}
await worker.drain();
assert.deepEqual(
  warnings.filter((line) => !/attempt 1 failed: (Error: undone|GiveUp)/.test(line)),
  [],
);
await Promise.all([prisma.$disconnect(), builder.destroy(), pool.end()]);
