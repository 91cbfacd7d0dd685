// Ordinary work with postgres.js, on the server that libpq's variables name.
import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { Readable } from 'node:stream'
import { pipeline } from 'node:stream/promises'
import postgres from 'postgres'

const numbers = [...Array(40).keys()]

/** @returns {Promise<{ all: Promise<number[]> }>} resolved once it listens */
async function listen() {
  const own = postgres()
  /** @type {number[]} */
  const payloads = []
  /** @type {() => void} */
  let complete
  const completed = new Promise(resolve => { complete = resolve })
  await own.listen('items', payload => payloads.push(Number(payload)) === numbers.length && complete())
  return { all: completed.then(() => own.end()).then(() => payloads) }
}

const listeners = await Promise.all(Array.from({ length: 8 }, listen))
const sql = postgres({ max: 8, connection: { application_name: 'shop' } })
await sql`CREATE TABLE item(n int, name text)`

/** @param {number} n */
async function work(n) {
  await sql.begin(async sql => {
    await sql`INSERT INTO item VALUES (${n}, ${'日本'})`
    await assert.rejects(sql.savepoint(sql => sql`SELECT 1 / ${0}::int`), { code: '22012' })
  })
  const [rows] = await Promise.all([
    sql`SELECT name, current_setting('application_name') FROM item WHERE n = ${n}`.values(),
    sql.notify('items', String(n)),
  ])
  assert.deepEqual([...rows], [['日本', 'shop']])
}

await Promise.all(numbers.map(work))
for (const { all } of listeners) {
  assert.deepEqual((await all).sort((a, b) => a - b), numbers)
}

await pipeline(Readable.from(['40\n', '41\n']), await sql`COPY item(n) FROM STDIN`.writable())
let count = 0
for await (const rows of sql`SELECT n FROM item`.cursor(5)) count += rows.length
assert.equal(count, 42)
await sql.end()
console.log('postgres.js', JSON.parse(readFileSync(new URL('node_modules/postgres/package.json', import.meta.url), 'utf8')).version)
