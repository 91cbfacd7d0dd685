// The application's own connection or transaction, in whichever library it has one. None of them is imported.

/**
 * A pool or a client of node-postgres, and the adapter for any other library. The text has the parameters $1, $2 and
 * so on. Every value and every column is text or null.
 */
export interface Queryable {
  query(text: string, values: (string | null)[]): PromiseLike<{ rows: Record<string, unknown>[] }>;
}

interface Prisma {
  $queryRawUnsafe(text: string, ...values: unknown[]): PromiseLike<unknown>;
}

interface Kysely {
  executeQuery(query: object): PromiseLike<{ rows: unknown[] }>;
}

interface Knex {
  raw(text: string, values: (string | null)[]): PromiseLike<unknown>;
}

interface Drizzle {
  execute(query: string | object): PromiseLike<unknown>;
  selectDistinctOn: unknown;
}

/** A pool, a connection or a transaction of node-postgres, Prisma, Drizzle, Kysely or Knex, or your own Queryable. */
export type Database = Queryable | Prisma | Drizzle | Kysely | Knex;

/** Runs a query whose one column is text and is called value, and returns that of each row. */
export async function column(db: Database, text: string, values: (string | null)[]): Promise<(string | null)[]> {
  const result = await send(db, text, values);
  const rows = (Array.isArray(result) ? result : (result as { rows: unknown[] }).rows) as { value: unknown }[];
  return rows.map(({ value }) => (value === null ? null : String(value)));
}

function send(db: Database, text: string, values: (string | null)[]): PromiseLike<unknown> {
  if (has<Prisma>(db, "$queryRawUnsafe")) return db.$queryRawUnsafe(text, ...values);
  if (has<Kysely>(db, "executeQuery")) {
    const query = { kind: "RawNode", sqlFragments: [text], parameters: [] };
    return db.executeQuery({ sql: text, parameters: values, query, queryId: { queryId: "pgherald" } });
  }
  if (has<Drizzle>(db, "selectDistinctOn")) {
    return db.execute({ getSQL: () => ({ toQuery: () => ({ sql: text, params: values }) }) });
  }
  if (has<Knex>(db, "raw")) {
    const ordered = [...text.matchAll(/\$(\d+)/g)].map(([, place]) => values[Number(place) - 1] ?? null);
    return db.raw(text.replace(/\$\d+/g, "?"), ordered);
  }
  if (has<Queryable>(db, "query")) return db.query(text, values);
  throw new TypeError("expected a client of node-postgres, Prisma, Drizzle, Kysely or Knex, or an object with query()");
}

function has<Library>(db: unknown, method: keyof Library): db is Library {
  return typeof (db as Library | undefined)?.[method] === "function";
}

const ROLE_WITHOUT_ACCESS = `SELECT CASE WHEN current_setting('role') = 'none' THEN NULL
  WHEN NOT has_schema_privilege('pgherald', 'USAGE') THEN current_setting('role')
  WHEN NOT has_function_privilege(to_regproc('pgherald.complete'), 'EXECUTE') THEN current_setting('role') END AS value`;
const SET_LOCAL_ROLE = "SELECT set_config('role', $1::text, true) AS value";

/**
 * Like column, in a handler's transaction. If that has taken a role without access to the queue, such as a tenant's,
 * the query runs as the connection's own. The handler's role comes back afterwards, for deferred triggers too.
 */
export async function columnAsWorker(
  tx: Database,
  text: string,
  values: (string | null)[],
): Promise<(string | null)[]> {
  const [role] = await column(tx, ROLE_WITHOUT_ACCESS, []);
  if (!role) return column(tx, text, values);
  await column(tx, SET_LOCAL_ROLE, [null]);
  const result = await column(tx, text, values); // an error aborts the transaction, which undoes the change of role
  await column(tx, SET_LOCAL_ROLE, [role]);
  return result;
}

/** Returns Postgres's code for an error, or "". Drizzle and Prisma wrap the driver's error in their own. */
export function sqlState(error: unknown): string {
  type Raw = { severity?: string; code?: string; originalCode?: string };
  type Wrapper = Raw & { cause?: Raw; meta?: Raw & { driverAdapterError?: { cause?: Raw } } };
  const outer = (error ?? {}) as Wrapper;
  if (outer.severity) return outer.code ?? "";
  if (outer.cause?.severity) return outer.cause.code ?? "";
  return outer.meta?.driverAdapterError?.cause?.originalCode ?? outer.meta?.code ?? "";
}

/** Whether Postgres objected to a value: a data exception, or a limit such as the depth of JSON. */
export function refusesData(error: unknown): boolean {
  return /^(22|54)/.test(sqlState(error));
}
