-- Every job has one immutable row in _jobs, and a row in exactly one of:
--
--   _backlog   it has a key, and is not yet that key's head
--   _heads     it is next in its key, or has no key
--   _outcomes  it has finished
--
-- Names that start with an underscore are private and may change in any release.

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
