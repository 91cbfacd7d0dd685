// Ordinary work with node-postgres, on the server that libpq's variables name.
import assert from 'node:assert/strict'
import { on } from 'node:events'
import { readFileSync } from 'node:fs'
import pg from 'pg'

const listeners = await Promise.all(Array.from({ length: 8 }, async () => {
  const client = new pg.Client()
  await client.connect()
  await client.query('LISTEN items')
  return { client, heard: on(client, 'notification') }
}))

const pool = new pg.Pool({ max: 8, application_name: 'shop', statement_timeout: 50000, options: '-c app.tenant=first' })
await pool.query('CREATE TABLE item(n int, name text)')

/** @param {number} n */
async function work(n) {
  const client = await pool.connect()
  await client.query('BEGIN')
  await client.query({ name: 'insert', text: 'INSERT INTO item VALUES ($1, $2)', values: [n, '日本'] })
  await client.query("SELECT pg_notify('items', $1)", [n])
  await client.query('COMMIT')
  await assert.rejects(client.query('SELECT 1 / $1', [0]), { code: '22012' })
  const { rows } = await client.query({
    name: 'read',
    text: "SELECT name, current_setting('application_name'), current_setting('statement_timeout'), current_setting('app.tenant') FROM item WHERE n = $1",
    values: [n],
    rowMode: 'array',
  })
  assert.deepEqual(rows, [['日本', 'shop', '50s', 'first']])
  client.release()
}

const numbers = [...Array(40).keys()]
await Promise.all(numbers.map(work))
for (const { client, heard } of listeners) {
  const payloads = []
  for await (const [{ payload }] of heard) {
    if (payloads.push(Number(payload)) === numbers.length) break
  }
  assert.deepEqual(payloads.sort((a, b) => a - b), numbers)
  await client.end()
}
await pool.end()
console.log('node-postgres', JSON.parse(readFileSync(new URL('node_modules/pg/package.json', import.meta.url), 'utf8')).version)
