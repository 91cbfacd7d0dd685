// A change does exactly what was confirmed. Each test has a queue of its own.

import assert from "node:assert/strict";
import { test } from "node:test";
import { button, confirm, fitsBothWidths, link, open, page, row, rows, section, sees, sql } from "./rig.js";

const enqueue = (queue, n, options = "") =>
  sql(`SELECT max(pgherald.enqueue('${queue}', 'k', max_attempts => 1 ${options && `, ${options}`})) FROM generate_series(1, ${n})`);
const work = (queue, n, outcome) => sql(`SELECT count(pgherald.${outcome}) FROM pgherald.claim('${queue}', ${n}, '1 hour')`);
const fail = (queue, n) => work(queue, n, "fail(id, attempt, 'no')");
const census = (queue) =>
  sql(`SELECT status || ' ' || count(*) FROM pgherald.jobs WHERE queue = '${queue}' GROUP BY status ORDER BY status`);
const api = (path) =>
  page.evaluate(async (path) => {
    const response = await fetch(`${location.origin}/api/databases/postgres/${path}`, { method: "POST" });
    return { status: response.status, ...(await response.json()) };
  }, path);

async function failedJobs(queue, n) {
  const last = await enqueue(queue, n);
  await fail(queue, n);
  return Number(last);
}

async function confirmAfter(opener, confirmation, meanwhile, ...outcome) {
  await button(opener).click();
  await button(confirmation).waitFor();
  await meanwhile();
  await button(confirmation).click();
  await sees("#toast", ...outcome);
}

for (const [verb, done, left] of [
  ["Delete", "Deleted", "failed 11, pending 1"],
  ["Retry", "Retried", "failed 11, pending 19"],
]) {
  test(`${verb} all takes only the failed jobs that were counted, and still are as they were`, async () => {
    const queue = verb.toLowerCase();
    await sql(`SELECT pgherald.enqueue('${queue}', 'k', max_attempts => 1, run_at => now() + '1 day') FROM generate_series(1, 10)`);
    const last = await failedJobs(queue, 20);
    await open(`jobs/DB?queue=${queue}&status=failed`);
    await rows(20);
    const meanwhile = async () => {
      // Ten older jobs fail, one is retried and fails again, and one is retried.
      await sql(`SELECT pgherald.retry(id) FROM pgherald.jobs WHERE queue = '${queue}' AND (status = 'pending' OR id = ${last})`);
      await fail(queue, 11);
      await sql(`SELECT pgherald.retry(${last - 1})`);
    };
    await confirmAfter(`${verb} all…`, `${verb} 20 jobs`, meanwhile, `${done} 18 jobs. Left 2`);
    assert.equal(await census(queue), left);
  });
}

test("Cancel all spares a job that has started, and one that has come back", async () => {
  const old = await failedJobs("cancel", 1);
  await enqueue("cancel", 5);
  await open("jobs/DB?queue=cancel&status=pending");
  await rows(5);
  const meanwhile = () => sql(`SELECT 1 FROM pgherald.claim('cancel', 1, '1 hour'); SELECT pgherald.retry(${old})`);
  await confirmAfter("Cancel all…", "Cancel 5 jobs", meanwhile, "Cancelled 4 jobs. Left 1");
  assert.equal(await census("cancel"), "cancelled 4, in_progress 1, pending 1");
});

test("one job is not deleted if someone has retried it meanwhile, or another has begun to wait for it", async () => {
  const id = await failedJobs("one", 1);
  await open(`jobs/DB/${id}`);
  await confirmAfter("Delete…", "Delete 1 job", () => sql(`SELECT pgherald.retry(${id})`), "has changed since you saw it");
  await sees(".facts", "pending");
  await button("Close").click();
  await confirmAfter("Delete…", "Delete 1 job", () => enqueue("one", 1, `after => '{${id}}'`), "has changed since you saw it");
  assert.equal(await census("one"), "pending 2");
});

test("the dialog counts what will change by status, and starts scheduled jobs only if asked", async () => {
  await enqueue("mixed", 97);
  await work("mixed", 97, "complete(id, attempt)::text");
  await failedJobs("mixed", 2);
  await enqueue("mixed", 3, "run_at => now() + '30 days'");
  const scheduled = () => sql("SELECT count(*) FROM pgherald.jobs WHERE queue = 'mixed' AND run_at > now()");
  await open("jobs/DB?queue=mixed");
  await sees(".tabs", "102");
  await button("Cancel all…").click();
  await sees("dialog", "Cancel 3 jobs?", "3 pending");
  await button("Back").click();
  const look = async () => {
    await sees("dialog", "2 failed", "Also start 3 scheduled jobs");
    await fitsBothWidths("dialog");
  };
  await confirmAfter("Retry all…", "Retry 2 jobs", look, "Retried 2 jobs.");
  assert.equal(await scheduled(), "3");
  await button("Retry all…").click();
  await page.getByLabel("Also start").check();
  await button("Retry 3 jobs").click();
  await sees("#toast", "Retried 3 jobs.");
  assert.equal(await scheduled(), "0");
});

test("the jobs that a deletion cancels are counted, and listed on the job's page", async () => {
  const id = await failedJobs("root", 1);
  const last = await enqueue("leaves", 25, `after => '{${id}}'`);
  await enqueue("leaves", 2, `after => '{${last}}'`);
  await open(`jobs/DB/${id}`);
  await sees(section("Jobs that wait for it"), "25 jobs in all");
  assert.equal(await section("Jobs that wait for it").getByRole("link").count(), 25);
  await button("Delete…").click();
  await sees("dialog", "also cancels 27 waiting jobs");
  await button("Back").click();
  await open("jobs/DB?queue=root");
  await confirmAfter("Delete all…", "Delete 1 job", () => sees("dialog", "also cancels 27 waiting jobs"), "Deleted 1 job");
  assert.equal(await census("leaves"), "cancelled 27");
});

test("a job is not deleted if that would cancel jobs that began to wait for its waiters after the count", async () => {
  const root = await failedJobs("trunk", 1);
  const waiter = await enqueue("twigs", 1, `after => '{${root}}'`);
  const meanwhile = () => enqueue("twigs", 5, `after => '{${waiter}}'`);
  await open(`jobs/DB/${root}`);
  await confirmAfter("Delete…", "Delete 1 job", meanwhile, "has changed since you saw it");
  await button("Close").click();
  await open("jobs/DB?queue=trunk");
  await confirmAfter("Delete all…", "Delete 1 job", meanwhile, "Left 1");
  assert.equal(await census("twigs"), "pending 11");
});

test("Retry all counts neither jobs whose predecessor stays lost, nor those that would sleep on", async () => {
  const sleeper = await enqueue("futile", 1);
  await work("futile", 1, "sleep(id, attempt, 'nap', '1 day')");
  await enqueue("futile", 1, "run_at => now() + '1 day'");
  for (const lose of ["delete_job", "cancel"]) {
    const first = await enqueue("futile", 1);
    const second = await enqueue("futile", 1, `after => '{${first}}'`);
    await enqueue("futile", 1, `after => '{${second}}'`);
    await sql(`SELECT pgherald.${lose}(${first})`);
  }
  await open("jobs/DB?queue=futile");
  await rows(7);
  await confirmAfter("Retry all…", "Retry 3 jobs", () => sees("dialog", "Also start 1 scheduled job"), "Retried 3 jobs.");
  assert.equal(await census("futile"), "cancelled 2, pending 5");
  assert.equal(await sql(`SELECT count(*) FROM pgherald.jobs WHERE id = ${sleeper} AND run_at > now()`), "1");
});

test("a change that is cut off says how far it got", async () => {
  const last = Number(await enqueue("cut", 1000));
  // The second request's first transaction commits, and its next one loses the connection.
  await sql(`CREATE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END';
    CREATE TRIGGER cut BEFORE INSERT ON pgherald._outcomes FOR EACH ROW WHEN (NEW.id = ${last - 470}) EXECUTE FUNCTION cut()`);
  await open("jobs/DB?queue=cut");
  await confirm("Cancel all…", "Cancel 1,000 jobs", "Cancelled 450 of 1,000 jobs, and perhaps up to 50 more");
  assert.equal(await census("cut"), "cancelled 450, pending 550");
  await sql("DROP TRIGGER cut ON pgherald._outcomes");

  let requests = 0;
  await page.route("**/jobs/cancel?*", (route) => (++requests > 1 ? route.abort() : route.continue()));
  await confirm("Cancel all…", "Cancel 550 jobs", /Cancelled 250 of 550 jobs.*does not answer/);
  await page.unrouteAll();
});

test("a job whose state forbids a retry is skipped, and alone gets 409", async () => {
  // The second job is made to wait for the one behind it in its key.
  const first = await enqueue("knot", 1, "key => 'a'");
  const second = await enqueue("knot", 1, `key => 'b', after => '{${first}}'`);
  await sql(`SELECT pgherald.cancel(${second}); UPDATE pgherald._options SET after = '{${Number(second) + 1}}' WHERE id = ${second}`);
  await enqueue("knot", 1, "key => 'b'");
  await open("jobs/DB?status=cancelled&key=b");
  const alone = await api(`jobs/${second}/retry`);
  assert.deepEqual([alone.status, alone.error], [409, `job ${second} would wait for a job that waits for it`]);
  await sql("SELECT pgherald.cancel(pgherald.enqueue('knot', 'k')) FROM generate_series(1, 30)");
  await open("jobs/DB?queue=knot&status=cancelled");
  await rows(31);
  await confirm("Retry all…", "Retry 31 jobs", "Retried 30 jobs. Left 1");
});

test("leaving a view dismisses its dialog, and one that is still counting does not open", async () => {
  await enqueue("left", 2);
  await open("queues/DB");
  await link("left").click();
  await rows(2);
  await button("Delete all…").click();
  await sees("dialog", "Delete 2 jobs?");
  await page.goBack();
  await page.locator("dialog").waitFor({ state: "detached" });

  await link("left").click();
  await rows(2);
  const counted = page.waitForEvent("requestfinished", (request) => request.url().includes("/jobs/plan"));
  await page.route("**/jobs/plan?*", (route) => page.goBack().then(() => route.continue()), { times: 1 });
  await button("Delete all…").click();
  await counted;
  await page.waitForResponse(/\/queues$/);
  await button("Limits of left").click();
  await sees("dialog", "Limits of left");
  await button("Back").click();
  assert.equal(await census("left"), "pending 2");
});

test("a double click pauses a queue and no more", async () => {
  await enqueue("twice", 1);
  await open("queues/DB");
  await button("Pause twice").hover();
  await page.mouse.down();
  await page.mouse.up();
  await button("Resume twice").hover();
  const posts = [];
  page.on("request", (request) => request.method() === "POST" && posts.push(request.url()));
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  await page.waitForResponse(/\/queues$/);
  assert.deepEqual(posts, []);
  await sees(row("twice"), "paused");
});

test("a filter is in force as soon as it is typed", async () => {
  await enqueue("typed", 3, "key => 'mine'");
  await enqueue("typed", 4, "key => 'theirs'");
  await open("jobs/DB?queue=typed");
  await rows(7);
  await page.getByLabel("Key").pressSequentially("mine");
  await button("Delete all…").press("Enter");
  await sees("dialog", "Delete 3 jobs?", "key mine");
  await button("Back").click();
  await rows(3);
});

test("limits that someone else has changed are not overwritten", async () => {
  await enqueue("limited", 1);
  await open("queues/DB");
  const meanwhile = async () => {
    await page.getByLabel("Most jobs running").fill("4");
    await sql("SELECT pgherald.limit_queue('limited', rate => 100, per => '150 s')");
  };
  await confirmAfter("Limits of limited", "Save", meanwhile, "someone else has changed");
  await sees(row("limited"), "100 per 150 s");
  await confirmAfter("Limits of limited", "Save", () => page.getByLabel("Most jobs running").fill("4"), "Saved");
  await sees(row("limited"), "4 at once, 100 per 150 s");
});

test("a job that waits for a failed one leads to it, however many others it waits for", async () => {
  await enqueue("many", 150);
  const failed = await failedJobs("culprit", 1);
  const waiting = await enqueue("blocked", 1, `after => ARRAY(SELECT id FROM pgherald.jobs WHERE queue IN ('many', 'culprit'))`);
  const indirect = await enqueue("blocked", 1, `after => '{${waiting}}'`);
  await open("");
  await page.locator(".attention li", { hasText: "queue blocked" }).getByRole("link", { name: "Show blocked jobs" }).click();
  await rows(1);
  await link(`#${waiting}`).click();
  await sees(section("Waits for"), "151 jobs in all");
  assert.match(await section("Waits for").getByRole("listitem").first().innerText(), new RegExp(`^#${failed} k\\s*failed`));
  assert.equal(await button("Retry…").count(), 0);
  await fitsBothWidths("blocked");
  assert.equal((await api(`jobs/${waiting}/retry`)).status, 409);
  await open(`jobs/DB/${indirect}`);
  await sees("h1", `#${indirect}`);
  await link(`go to job ${failed}`).click();
  await confirm("Retry…", "Retry 1 job", `Retried job ${failed}`);
});

// This comes last, since the page keeps the clock.
test("the outcome of a change to many jobs stays until it is closed", async () => {
  await enqueue("stays", 2);
  await page.clock.install();
  await open("jobs/DB?queue=stays");
  await page.reload();
  await rows(2);
  await confirm("Cancel all…", "Cancel 2 jobs", "Cancelled 2 jobs.");
  await page.clock.fastForward(9000);
  assert.match(await page.locator("#toast").innerText(), /Cancelled 2 jobs/);
});
