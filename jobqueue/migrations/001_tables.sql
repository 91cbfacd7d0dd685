-- Every job has one immutable row in _jobs, and a row in exactly one of:
--
--   _backlog   it has a key, and is not yet that key's head
--   _heads     it is next in its key, or has no key
--   _outcomes  it has finished
--
-- Names that start with an underscore are private and may change in any release.
--
-- Advisory locks, as (class, object):
--   (1885825124, 1)  migration        (1885825124, 3)  gate, see _ring
--   (1885825124, 2)  scheduler leader (1885825124, 4)  presence, see _ring
--   (1885825124, 5)  held by one of the transactions that ring
--   (1885825125, hash of a queue)     the right to give that queue's keys a head
--   (1885825126, hash of a queue)     shared by those who change that queue's backlog without that right

CREATE SEQUENCE pgherald._job_ids AS bigint CACHE 1; -- a cache would break the order between sessions

CREATE TABLE pgherald._jobs (
    id           bigint PRIMARY KEY,
    run_at       timestamptz NOT NULL,
    created_at   timestamptz NOT NULL,
    priority     int NOT NULL,
    max_attempts int NOT NULL,
    queue        text COLLATE "C" NOT NULL,
    kind         text NOT NULL,
    key          text COLLATE "C",
    args         jsonb NOT NULL
);

CREATE TABLE pgherald._backlog (
    id            bigint NOT NULL,
    run_at        timestamptz NOT NULL,
    priority      int NOT NULL,
    attempt       int NOT NULL,
    attempts_left int NOT NULL,
    queue         text COLLATE "C" NOT NULL,
    key           text COLLATE "C" NOT NULL,
    PRIMARY KEY (key, queue, id) -- the key first, since it settles most comparisons
);

-- A hint says: this key may have jobs and no head.
CREATE TABLE pgherald._hints (
    turn     timestamptz NOT NULL,
    priority int, -- NULL: that of the key's next job, which the writer did not read
    queue    text COLLATE "C" NOT NULL,
    key      text COLLATE "C" NOT NULL
);
CREATE INDEX _hints_order ON pgherald._hints (queue, priority NULLS FIRST, turn);
-- Under a publication FOR ALL TABLES, Postgres refuses to delete from a table that has no identity.
ALTER TABLE pgherald._hints REPLICA IDENTITY FULL;

-- A revoked head is what remains of a job that was cancelled while it ran: it
-- keeps the key's next job back until the handler has stopped or its lease is over.
CREATE TYPE pgherald._state AS ENUM ('ready', 'delayed', 'running', 'revoked');

CREATE TABLE pgherald._heads (
    id            bigint PRIMARY KEY,
    due           timestamptz NOT NULL, -- ready: its turn; delayed: its start; otherwise the end of its first lease
    state         pgherald._state NOT NULL,
    priority      int NOT NULL,
    attempt       int NOT NULL,         -- never goes back, since it fences stale workers
    attempts_left int NOT NULL,
    queue         text COLLATE "C" NOT NULL,
    key           text COLLATE "C",
    back_offs     smallint NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX _heads_key ON pgherald._heads (key, queue) WHERE key IS NOT NULL;
CREATE INDEX _heads_ready ON pgherald._heads (queue, priority, due, id) WHERE state = 'ready';
CREATE INDEX _heads_timed ON pgherald._heads (queue, state, due) WHERE state <> 'ready';

-- Kept apart from _heads: a REPEATABLE READ handler could not delete a head that a heartbeat had updated.
CREATE TABLE pgherald._heartbeats (
    id       bigint NOT NULL,
    deadline timestamptz NOT NULL,
    attempt  int NOT NULL,
    PRIMARY KEY (id, attempt)
);

CREATE TYPE pgherald._outcome AS ENUM ('completed', 'failed', 'cancelled');

CREATE TABLE pgherald._outcomes (
    id          bigint PRIMARY KEY,
    finished_at timestamptz NOT NULL,
    status      pgherald._outcome NOT NULL,
    attempt     int NOT NULL,
    queue       text COLLATE "C" NOT NULL
);
CREATE INDEX _outcomes_age ON pgherald._outcomes (queue, status, finished_at);

CREATE TABLE pgherald._errors (
    id      bigint NOT NULL,
    at      timestamptz NOT NULL,
    attempt int NOT NULL,
    error   text NOT NULL,
    PRIMARY KEY (id, attempt)
);

CREATE TABLE pgherald._dedupe (
    id         bigint NOT NULL,
    expires_at timestamptz NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    dedupe_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, dedupe_key)
);
CREATE INDEX _dedupe_age ON pgherald._dedupe (expires_at);

CREATE TABLE pgherald._inbox (
    seen_at    timestamptz NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, message_id)
);
CREATE INDEX _inbox_age ON pgherald._inbox (seen_at);

CREATE TABLE pgherald._paused (queue text COLLATE "C" PRIMARY KEY);

CREATE TABLE pgherald._settings (
    name  text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL, -- empty: every queue
    value interval NOT NULL,
    PRIMARY KEY (name, queue)
);

CREATE TABLE pgherald._schedules (
    name         text COLLATE "C" PRIMARY KEY,
    cron         text NOT NULL,
    time_zone    text NOT NULL,
    queue        text NOT NULL,
    kind         text NOT NULL,
    args         jsonb NOT NULL,
    key          text,
    priority     int NOT NULL,
    max_attempts int NOT NULL,
    next_at      timestamptz NOT NULL
);
CREATE INDEX _schedules_next ON pgherald._schedules (next_at);

-- Every row of these tables dies young, and claims step over the dead until a
-- vacuum. Truncation is off because it takes a lock that stops the queue.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['_backlog', '_hints', '_heads', '_heartbeats'] LOOP
        EXECUTE format('ALTER TABLE pgherald.%I SET (
            autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
            autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false)', name);
    END LOOP;
    FOREACH name IN ARRAY ARRAY['_jobs', '_outcomes', '_errors', '_dedupe', '_inbox'] LOOP
        EXECUTE format('ALTER TABLE pgherald.%I SET (autovacuum_vacuum_scale_factor = 0.05)', name);
    END LOOP;
END $$;

CREATE VIEW pgherald.jobs AS
SELECT s.id, s.queue, s.kind, s.args, s.key, s.status, s.attempt, s.max_attempts, s.priority,
       coalesce((SELECT jsonb_agg(jsonb_build_object('attempt', e.attempt, 'at', e.at, 'error', e.error) ORDER BY e.attempt)
                 FROM pgherald._errors e WHERE e.id = s.id), '[]') AS errors,
       s.created_at, s.run_at, s.finished_at
FROM (
    SELECT j.id, b.queue, j.kind, j.args, b.key, 'pending' AS status, b.attempt, j.max_attempts, j.priority,
           j.created_at, b.run_at, NULL::timestamptz AS finished_at
    FROM pgherald._backlog b JOIN pgherald._jobs j USING (queue, key, id)
    UNION ALL
    SELECT j.id, h.queue, j.kind, j.args, h.key, CASE h.state WHEN 'running' THEN 'in_progress' ELSE 'pending' END,
           h.attempt, j.max_attempts, j.priority,
           j.created_at, CASE h.state WHEN 'running' THEN j.run_at ELSE h.due END, NULL
    FROM pgherald._heads h JOIN pgherald._jobs j USING (id) WHERE h.state <> 'revoked'
    -- A branch per outcome lets a filter on status skip the others and use the index.
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'completed', o.attempt, j.max_attempts, j.priority, j.created_at, j.run_at, o.finished_at
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'completed'
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'failed', o.attempt, j.max_attempts, j.priority, j.created_at, j.run_at, o.finished_at
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'failed'
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'cancelled', o.attempt, j.max_attempts, j.priority, j.created_at, j.run_at, o.finished_at
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'cancelled'
) s;

-- _publish makes functions entry points. They run as the schema's owner, so that
-- callers need no right to the tables, and only those granted EXECUTE may call.
--
-- A queue's tables go from empty to millions of rows between two ANALYZEs, so no
-- plan may depend on statistics: the settings leave only index scans, which also
-- mark dead entries, and each query is written so that one index alone fits.
-- CREATE OR REPLACE undoes all this: publish a function again after replacing it.
CREATE PROCEDURE pgherald._publish(VARIADIC names text[]) LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY names LOOP
        EXECUTE format('ALTER FUNCTION pgherald.%I SECURITY DEFINER SET search_path = pg_catalog, pg_temp
            SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
            SET plan_cache_mode = force_generic_plan', name);
        EXECUTE format('REVOKE ALL ON FUNCTION pgherald.%I FROM PUBLIC', name);
    END LOOP;
END $$;
