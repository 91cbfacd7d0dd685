-- Tenants, steps and signals; twins that are kept apart by the claim; a primary key for every table.

-- As in 008_job_features.sql.
DO $$
DECLARE
    old_timeout CONSTANT text := current_setting('lock_timeout');
BEGIN
    FOR try IN 1..120 LOOP
        BEGIN
            PERFORM set_config('lock_timeout', '200ms', true);
            ALTER VIEW IF EXISTS pgherald.jobs RESET (check_option);
            ALTER VIEW IF EXISTS pgherald.schedules RESET (check_option);
            LOCK TABLE pgherald._schedules, pgherald._uniques, pgherald._jobs, pgherald._heads, pgherald._backlog, pgherald._hints,
                pgherald._outcomes, pgherald._errors, pgherald._options, pgherald._waits, pgherald._rechecks, pgherald._removed,
                pgherald._marks, pgherald.relays;
            PERFORM set_config('lock_timeout', old_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(random() / 2);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = 'a long transaction is using the job tables: try again once it has ended';
END $$;

-- These have other parameters or results now, or are gone.
DROP FUNCTION IF EXISTS pgherald.enqueue, pgherald.schedule, pgherald.queue_stats, pgherald.find_jobs, pgherald._exchange,
    pgherald._place, pgherald._enqueue_with_options, pgherald._parse_jobs, pgherald._promote, pgherald._drain, pgherald._drain_for,
    pgherald._complete_many, pgherald._start, pgherald._fail_unreadable, pgherald._lock_pending, pgherald._take_unique_key,
    pgherald._merge, pgherald._join_twins, pgherald._add_waits, pgherald._hold, pgherald._lost_predecessor, pgherald._free,
    pgherald._withdraw, pgherald._cancel_waiting, pgherald._fire_schedules, pgherald._used;
DROP SEQUENCE pgherald._limits_used;

-- Tools that move a database set the sequences that columns own. sql/sequences.sql sees to the rest.
ALTER SEQUENCE pgherald._job_ids OWNED BY pgherald._jobs.id;
ALTER SEQUENCE pgherald._message_ids OWNED BY pgherald._staged.id;

ALTER TABLE pgherald._jobs ADD tenant text COLLATE "C", ADD meta jsonb;
ALTER TABLE pgherald._schedules ADD tenant text, ADD meta jsonb;
-- The rows in pg_trigger of a polling relay's triggers. Another version of one means that it was altered.
ALTER TABLE pgherald.relays ADD trigger_versions jsonb;
-- NULL is 'wait'.
ALTER TABLE pgherald._options ADD if_failed text;
ALTER TABLE pgherald._waits ADD if_failed text;
-- by_failure: the job failed, or was cancelled because a job before it did.
ALTER TABLE pgherald._outcomes ADD by_failure boolean;
ALTER TABLE pgherald._removed ADD by_failure boolean;
-- A cancellation's reason stands beside the error of the last attempt.
ALTER TABLE pgherald._errors DROP CONSTRAINT _errors_pkey, ADD PRIMARY KEY (id, attempt, at);

-- turned_back: it waits for a twin and nothing else. See sql/unique.sql.
-- stride: a running average of the distance between the ids of its key's jobs, if known. See sql/keys.sql.
ALTER TABLE pgherald._heads ADD tenant text COLLATE "C", ADD unique_key text COLLATE "C", ADD turned_back boolean, ADD stride int;
ALTER TABLE pgherald._backlog ADD tenant text COLLATE "C", ADD unique_key text COLLATE "C";
UPDATE pgherald._heads h SET unique_key = o.unique_key FROM pgherald._options o WHERE o.id = h.id AND o.unique_key IS NOT NULL;
UPDATE pgherald._backlog b SET unique_key = o.unique_key FROM pgherald._options o WHERE o.id = b.id AND o.unique_key IS NOT NULL;
-- The row is now only what a key's enqueuers take turns at. writer is the last transaction that added a job.
ALTER TABLE pgherald._uniques DROP twins, ADD writer xid8;

-- _heads_key is not unique, since that check would visit every dead head of the key. The newest head comes first.
DROP INDEX pgherald._heads_key, pgherald._heads_ready, pgherald._waits_of;
CREATE INDEX _heads_key ON pgherald._heads (key, queue, id DESC) WITH (deduplicate_items = off) WHERE key IS NOT NULL;
CREATE INDEX _heads_ready ON pgherald._heads (queue, priority, due, id) WHERE state = 'ready' AND tenant IS NULL;
CREATE INDEX _heads_tenant ON pgherald._heads (tenant, queue, state, priority, due, id) WHERE tenant IS NOT NULL;
-- The CASE is _standing. With -id, no primary key competes for a query.
CREATE INDEX _heads_twins ON pgherald._heads
    (unique_key, queue, (CASE WHEN state >= 'running' THEN 0 WHEN isfinite(due) OR turned_back THEN 1 ELSE 2 END), (-id))
    WHERE unique_key IS NOT NULL;
CREATE INDEX _backlog_twins ON pgherald._backlog (unique_key, queue, isfinite(run_at), (-id)) WHERE unique_key IS NOT NULL;
CREATE INDEX _waits_of ON pgherald._waits (id, (-predecessor));

-- A hint with an empty key says that heads have become ready, and where: see sql/keys.sql.
UPDATE pgherald._hints SET priority = -2147483648 WHERE priority IS NULL;
DROP INDEX pgherald._hints_order;
ALTER TABLE pgherald._hints
    ALTER priority SET DEFAULT -2147483648, -- goes first: the writer did not read the priority of the key's next job
    ADD id bigint,                          -- the lowest job that the writer put in the backlog
    ADD tenant text COLLATE "C",
    ADD ready_priority int,
    ADD ready_since timestamptz,
    ADD number bigint GENERATED BY DEFAULT AS IDENTITY,
    ADD PRIMARY KEY (queue, priority, turn, number),
    REPLICA IDENTITY DEFAULT;
CREATE INDEX _hints_tenant ON pgherald._hints (queue, tenant, priority, turn) WHERE tenant IS NOT NULL;

DROP INDEX pgherald._rechecks_order;
ALTER TABLE pgherald._rechecks ADD number bigint GENERATED BY DEFAULT AS IDENTITY,
    ADD PRIMARY KEY (queue, at, number), REPLICA IDENTITY DEFAULT;

DELETE FROM pgherald._marks; -- the next claim leaves a new one
DROP INDEX pgherald._marks_latest;
ALTER TABLE pgherald._marks ADD first_hint timestamptz NOT NULL, ADD PRIMARY KEY (queue, number, written_at), REPLICA IDENTITY DEFAULT;

-- Jobs of the backlog whose ids are not above that of their key's head. See sql/keys.sql.
CREATE TABLE pgherald._stragglers (
    id    bigint NOT NULL,
    queue text COLLATE "C" NOT NULL,
    key   text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, key, id)
);
INSERT INTO pgherald._stragglers
SELECT min(b.id), queue, key FROM pgherald._backlog b JOIN pgherald._heads h USING (queue, key) WHERE b.id <= h.id GROUP BY queue, key;
UPDATE pgherald._hints h SET id = (SELECT min(id) FROM pgherald._backlog WHERE queue = h.queue AND key = h.key);

-- Unique jobs that could not be started because a transaction had them locked.
CREATE TABLE pgherald._passed_over (
    id      bigint NOT NULL,
    at      timestamptz NOT NULL,
    attempt int NOT NULL,
    PRIMARY KEY (id, attempt, at)
);

-- What an open transaction has given one unique job, again and again. No row outlives its transaction.
CREATE TABLE pgherald._amendments (
    writer xid8 NOT NULL,
    id     bigint NOT NULL,
    number bigint NOT NULL,
    run_at timestamptz, -- NULL: unchanged
    kind   text NOT NULL,
    args   jsonb NOT NULL,
    meta   jsonb,
    PRIMARY KEY (writer, id, number)
);

-- The completed jobs that have been removed, which tells them from jobs that never committed. A row holds ids
-- of one block of 1,024. The row 0 holds all that are too old to tell.
CREATE TABLE pgherald._forgotten (
    first_id bigint PRIMARY KEY,
    at       timestamptz NOT NULL,
    ids      int8multirange NOT NULL
);
CREATE INDEX _forgotten_age ON pgherald._forgotten (at);
INSERT INTO pgherald._forgotten SELECT 0, 'infinity', int8multirange(int8range(0, last_value, '[]')) FROM pgherald._job_ids WHERE is_called;

-- Predecessors that were nowhere to be seen. Their transactions began before the transaction `noted_by`.
CREATE TABLE pgherald._unseen (
    noted_by xid8 NOT NULL,
    id       bigint NOT NULL,
    PRIMARY KEY (noted_by, id)
);

-- The job id may call results_of, so the predecessor's result moves to _kept_results when that job is removed.
CREATE TABLE pgherald._readers (
    predecessor bigint NOT NULL,
    id          bigint NOT NULL,
    PRIMARY KEY (predecessor, id)
);
INSERT INTO pgherald._readers SELECT DISTINCT unnest(after), id FROM pgherald._options;
CREATE TABLE pgherald._kept_results (
    id     bigint PRIMARY KEY,
    result jsonb NOT NULL
);

-- See sql/tenants.sql.
CREATE TABLE pgherald._tenants (
    opens_at      timestamptz,          -- '-infinity': it may start a job; 'infinity': it is full; NULL: it has no ready job
    turn          timestamptz NOT NULL, -- when it last started a job
    first_due     timestamptz NOT NULL, -- no ready head precedes (priority, first_due, first_id)
    first_id      bigint NOT NULL,
    keep_until    timestamptz NOT NULL,
    started       bigint NOT NULL DEFAULT 0, -- how many jobs it has started under a rate
    priority      int NOT NULL,
    most_running  int,                  -- no more of its jobs are running; NULL: unknown
    queue         text COLLATE "C" NOT NULL,
    tenant        text COLLATE "C" NOT NULL,
    starts_at     timestamptz[] NOT NULL DEFAULT '{}', -- its recent starts, in groups: the time of a group's last,
    starts_before bigint[] NOT NULL DEFAULT '{}',      -- and `started` before its first
    PRIMARY KEY (tenant, queue)
);
CREATE INDEX _tenants_turn ON pgherald._tenants (queue, opens_at, priority, turn) WHERE opens_at IS NOT NULL;
CREATE INDEX _tenants_idle ON pgherald._tenants (keep_until) WHERE opens_at IS NULL;

-- A row for each queue that has had tenants.
CREATE TABLE pgherald._rounds (
    plain_turn     timestamptz NOT NULL, -- when it last started a job without a tenant
    opened_until   timestamptz NOT NULL, -- no tenant that waits for its rate opens earlier
    first_turn     timestamptz NOT NULL, -- no open tenant precedes (first_priority, first_turn)
    first_priority int NOT NULL,
    queue          text COLLATE "C" PRIMARY KEY
) WITH (fillfactor = 10);

CREATE TABLE pgherald._tenant_limits (
    queue       text COLLATE "C" NOT NULL,
    tenant      text COLLATE "C" NOT NULL, -- empty: each tenant without a row of its own
    max_running int,
    rate        int,
    per         interval NOT NULL,
    PRIMARY KEY (queue, tenant)
);

-- A head of the tenant has become ready with that priority and turn. Without them, an attempt of the tenant has ended.
CREATE TYPE pgherald._tenant_news AS (tenant text COLLATE "C", priority int, since timestamptz);

-- What a claim has started. The first three arrays run in step.
CREATE TYPE pgherald._batch AS (ids bigint[], attempts int[], attempts_left int[], unique_ids bigint[], priorities int[]);

-- See sql/steps.sql.
CREATE TABLE pgherald._steps (
    id       bigint NOT NULL,
    saved_at timestamptz NOT NULL,
    attempt  int NOT NULL,
    name     text COLLATE "C" NOT NULL,
    value    jsonb,
    PRIMARY KEY (id, name)
);

CREATE TABLE pgherald._signals (
    sent_at timestamptz NOT NULL,
    name    text COLLATE "C" PRIMARY KEY,
    payload jsonb
);
CREATE INDEX _signals_age ON pgherald._signals (sent_at);

-- The job has asked for the signal, and has no outcome for it yet. attempt is the last that was suspended.
CREATE TABLE pgherald._awaits (
    id       bigint NOT NULL,
    deadline timestamptz NOT NULL,
    attempt  int NOT NULL,
    queue    text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    PRIMARY KEY (id, name)
);
CREATE INDEX _awaits_name ON pgherald._awaits (name);
CREATE INDEX _awaits_queue ON pgherald._awaits (queue);

-- A check says: this signal may have been sent while jobs await it.
CREATE TABLE pgherald._signal_checks (
    at     timestamptz NOT NULL,
    number bigint GENERATED BY DEFAULT AS IDENTITY,
    name   text COLLATE "C" NOT NULL,
    PRIMARY KEY (at, number)
);

-- As for the tables of the first migration.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['_stragglers', '_passed_over', '_amendments', '_tenants', '_rounds', '_awaits', '_signal_checks'] LOOP
        EXECUTE format('ALTER TABLE pgherald.%I SET (
            autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
            autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false)', name);
    END LOOP;
END $$;
