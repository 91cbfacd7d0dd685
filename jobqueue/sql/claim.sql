-- A claim takes the queue's lock, catches up with what others have left for it (timers, signals, rechecks
-- and hints), and starts the first ready heads that the limits allow.

CREATE OR REPLACE FUNCTION pgherald._together(a pgherald._batch, b pgherald._batch) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
BEGIN
    RETURN (a.ids || b.ids, a.attempts || b.attempts, a.attempts_left || b.attempts_left, a.unique_ids || b.unique_ids,
            a.priorities || b.priorities)::pgherald._batch;
END $$;

-- _without also puts the batch in the order of its ids.
CREATE OR REPLACE FUNCTION pgherald._without(batch pgherald._batch, dropped bigint[]) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(id), array_agg(attempt), array_agg(remaining) INTO batch.ids, batch.attempts, batch.attempts_left
    FROM (SELECT * FROM unnest(batch.ids, batch.attempts, batch.attempts_left) c(id, attempt, remaining)
          WHERE dropped IS NULL OR id NOT IN (SELECT unnest(dropped)) ORDER BY id) sorted;
    RETURN batch;
END $$;

-- A batch gives up on a head that an application's transaction has locked; the worker
-- then sets aside what _locked names, and goes on with the rest. The caller sees to the jobs that
-- wait for these. The keys of results are "id/attempt".
CREATE OR REPLACE FUNCTION pgherald._complete_many(q text, ids bigint[], attempts int[], results jsonb DEFAULT NULL,
    OUT freed text[], OUT floors bigint[], OUT strides int[], OUT finished bigint[], OUT tenants text[])
LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    t            timestamptz := clock_timestamp();
    only_attempt int := CASE WHEN attempts[1] = ALL (attempts) THEN attempts[1] END; -- spares a hash table
BEGIN
    IF results IS NOT NULL THEN
        PERFORM pgherald._check_json('result', value) FROM jsonb_each(results);
    END IF;
    WITH gone AS (
        -- CASE keeps the planner from making a join of this, or using a partial index.
        DELETE FROM pgherald._heads
        WHERE id = ANY (ids) AND CASE WHEN state IN ('running', 'revoked') AND queue = q
            THEN attempt = only_attempt OR (id, attempt) IN (SELECT * FROM unnest(ids, attempts)) END
        RETURNING id, attempt, key, state, started_at, worker, tenant, stride
    ), recorded AS (
        INSERT INTO pgherald._outcomes
        SELECT id, t, 'completed', attempt, q, started_at, worker, CASE WHEN results IS NOT NULL THEN results->(id || '/' || attempt) END
        FROM gone WHERE state = 'running'
    )
    SELECT array_agg(key) FILTER (WHERE key IS NOT NULL), array_agg(id) FILTER (WHERE key IS NOT NULL),
           array_agg(stride) FILTER (WHERE key IS NOT NULL),
           array_agg(id) FILTER (WHERE state = 'running'), array_agg(tenant) FILTER (WHERE tenant IS NOT NULL)
    INTO freed, floors, strides, finished, tenants FROM gone;
END $$;

-- _start starts up to n ready heads that have no tenant, of priorities before `until`. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._start(mark pgherald._marks, q text, n int, until bigint, t timestamptz, lease interval, claimer text,
    under_limit boolean) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
DECLARE
    batch pgherald._batch;
BEGIN
    WITH claimed AS (
        UPDATE pgherald._heads SET state = 'running', due = t + lease, attempt = attempt + 1, attempts_left = attempts_left - 1,
            limited = under_limit, started_at = t, worker = claimer
        WHERE ctid = ANY (ARRAY(
            SELECT h.tid FROM pgherald._stretches(mark) s, LATERAL (
                SELECT ctid AS tid FROM pgherald._heads
                WHERE queue = q AND state = 'ready' AND tenant IS NULL
                  AND (priority, due, id) >= (s.priority, s.due, s.id) AND priority < least(s.end_priority, until)
                  AND (unique_key IS NULL OR xmax = '0' OR pgherald._lock_or_pass_over(ctid, id, attempt))
                ORDER BY priority, due, id LIMIT n FOR UPDATE SKIP LOCKED) h
            LIMIT n))
        RETURNING id, attempt, attempts_left, priority, unique_key
    )
    SELECT array_agg(id), array_agg(attempt), array_agg(attempts_left), array_agg(id) FILTER (WHERE unique_key IS NOT NULL),
        array_agg(priority)
    INTO batch FROM claimed;
    RETURN batch;
END $$;

-- _fail_unreadable fails the attempts whose jobs cannot be sent in the client's encoding, which would
-- fail the whole claim, and returns the others. A worker with another encoding may take the retry.
CREATE OR REPLACE FUNCTION pgherald._fail_unreadable(q text, batch pgherald._batch) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
DECLARE
    job    record;
    sent   bytea;
    failed bigint[];
BEGIN
    FOR job IN
        SELECT c.*, (SELECT concat_ws(' ', kind, key, args, tenant, meta) FROM pgherald._jobs WHERE id = c.id) AS text
        FROM unnest(batch.ids, batch.attempts) c(id, attempt)
    LOOP
        BEGIN
            sent := convert_to(job.text, pg_client_encoding());
        EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
            PERFORM pgherald._end_attempt(job.id, job.attempt, 'fail', 'the worker''s client_encoding cannot hold the job: ' || SQLERRM, NULL);
            failed := failed || job.id;
        END;
    END LOOP;
    IF failed IS NULL THEN
        RETURN batch;
    END IF;
    PERFORM pgherald._ring('pgherald_jobs_' || q); -- the worker will take a short claim for an empty queue
    RETURN pgherald._without(batch, failed);
END $$;

-- _tell_of_room is for attempts that were completed without the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._tell_of_room(q text, tenants text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._hint_tenant(q, tenant, NULL, NULL) FROM (SELECT DISTINCT unnest(tenants)) ended(tenant);
    -- Unconditionally: a claim in flight may still count these jobs as running.
    IF tenants IS NOT NULL OR EXISTS (SELECT FROM pgherald._limits WHERE queue = q AND max_running IS NOT NULL) THEN
        PERFORM pgherald._ring('pgherald_jobs_' || q);
    END IF;
END $$;

-- _exchange completes a batch of attempts and claims up to n jobs. A row without a
-- kind is an attempt of the batch that no longer held its job.
CREATE OR REPLACE FUNCTION pgherald._exchange(q text, done_ids bigint[], done_attempts int[], n int, lease interval, timers boolean,
    claimer text DEFAULT NULL, results jsonb DEFAULT NULL)
RETURNS TABLE (id bigint, attempt int, kind text, args jsonb, key text, priority int, max_attempts int, created_at timestamptz,
               tenant text, meta jsonb, attempts_left int)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    t           timestamptz := clock_timestamp();
    freed       text[]; -- the keys of the completed jobs,
    floors      bigint[]; -- their ids
    strides     int[]; -- and their strides
    ceiling     bigint;
    finished    bigint[];
    tenants     text[];
    readied     int := 0;
    drained     record;
    promoted    record;
    direct      boolean;
    paused      boolean;
    limited     boolean;
    capped      boolean := false; -- by max_running
    hinted      boolean;
    more_hints  boolean := false;
    has_tenants boolean;
    has_awaits  boolean;
    has_waits   boolean;
    unused      boolean; -- an assignment costs less than PERFORM
    limits      pgherald._limits;
    room        int; -- NULL without limits
    mark        pgherald._marks;
    batch       pgherald._batch;
    wanted      int;
    claimed     int;
BEGIN
    IF pgherald._check_queue(q) AND pgherald._check_lease(lease) AND (n BETWEEN 0 AND 100000) IS NOT TRUE THEN
        PERFORM pgherald._reject('n', 'between 0 and 100000', n::text);
    END IF;
    IF claimer IS NOT NULL THEN
        unused := pgherald._check_text('worker', claimer, 255);
    END IF;
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE invalid_transaction_state USING MESSAGE = 'jobs must be claimed at isolation level READ COMMITTED',
            HINT = 'Claim in a transaction of its own. The handler may then use any level.';
    END IF;

    -- The rows are sent before the commit, so a worker that is frozen or cut off would keep
    -- its locks until TCP gave up. Servers that lack the option would log each use of it.
    IF current_setting('tcp_user_timeout') = '0' AND version() LIKE '%linux%' THEN
        unused := set_config('tcp_user_timeout', '10s', true) IS NULL;
    END IF;

    IF done_ids <> '{}' THEN
        SELECT * INTO freed, floors, strides, finished, tenants FROM pgherald._complete_many(q, done_ids, done_attempts, results);
        IF cardinality(finished) IS DISTINCT FROM cardinality(done_ids) THEN
            RETURN QUERY SELECT d.id, d.attempt, NULL, NULL::jsonb, NULL, 0, 0, t, NULL, NULL::jsonb, 0
            FROM unnest(done_ids, done_attempts) d(id, attempt)
            WHERE CASE WHEN d.id NOT IN (SELECT unnest(finished))
                THEN NOT pgherald._end_attempt(-d.id, d.attempt, 'release', NULL, '0') END;
        END IF;
    END IF;
    IF n = 0 AND freed IS NULL THEN
        IF done_ids <> '{}' THEN
            PERFORM pgherald._tell_waiting(q, finished), pgherald._tell_of_room(q, tenants);
        END IF;
        RETURN;
    END IF;

    unused := pg_advisory_xact_lock(1885825125, hashtext(q)) IS NULL;
    mark := pgherald._mark(q);
    t := clock_timestamp();
    SELECT EXISTS (SELECT FROM pgherald._paused WHERE queue = q), EXISTS (SELECT FROM pgherald._limits WHERE queue = q),
           EXISTS (SELECT FROM pgherald._rounds WHERE queue = q), EXISTS (SELECT FROM pgherald._awaits WHERE queue = q),
           pgherald._any_job_has_waited() AND EXISTS (SELECT FROM pgherald._waits WHERE predecessor = ANY (finished))
               OR (SELECT true FROM pgherald._rechecks WHERE queue = q ORDER BY at DESC LIMIT 1), -- the dead are at the front
           pgherald._has_hints(mark, q),
           timers AND (mark.first_expiry <= t OR EXISTS (
               SELECT FROM pgherald._heads WHERE queue = q AND state = 'delayed' AND due BETWEEN least(mark.first_delay, mark.look_back_to) AND t))
    INTO paused, limited, has_tenants, has_awaits, has_waits, hinted, timers;
    IF timers THEN
        unused := pgherald._fire_timers(q, t);
        has_waits := true; -- a lease may have been a job's last
        hinted := true;
    END IF;
    IF has_awaits THEN
        -- Earlier checks are the scheduler's, and mostly dead.
        drained := pgherald._pass_signals(least(mark.writer_began, mark.look_back_to));
        hinted := hinted OR has_tenants;
    END IF;
    IF limited THEN
        SELECT * INTO limits FROM pgherald._limits WHERE queue = q;
        room := (pgherald._allowance(limits, clock_timestamp())).room;
        n := least(n, room);
        capped := limits.max_running IS NOT NULL;
    END IF;
    IF paused THEN
        n := 0;
    END IF;
    IF has_waits THEN
        readied := pgherald._settle_for(q, n, finished);
        hinted := true; -- it may have cancelled a key's head
    END IF;
    IF hinted THEN
        drained := pgherald._drain_for(q, n, freed);
        readied := readied + drained.readied;
        more_hints := drained.more;
        ceiling := drained.ceiling;
        floors := CASE WHEN NOT more_hints THEN floors END; -- _promote would only find too many to tell
        mark := pgherald._mark(q);
        has_tenants := has_tenants OR EXISTS (SELECT FROM pgherald._rounds WHERE queue = q);
    END IF;
    IF tenants IS NOT NULL THEN
        readied := readied + pgherald._make_room(q, tenants);
    END IF;

    t := clock_timestamp();
    IF freed IS NOT NULL THEN
        -- With room for every ready head too, successors need not queue: that saves a row version each.
        direct := NOT has_tenants AND n >= cardinality(freed)
            AND pgherald._count_ready(q, n - cardinality(freed) + 1) <= n - cardinality(freed);
        promoted := pgherald._promote(q, freed, NULL, floors, strides, ceiling, CASE WHEN direct THEN t + lease END, t, claimer, capped);
        batch := promoted.started;
        readied := readied + promoted.readied;
        has_tenants := has_tenants OR promoted.has_tenants;
    END IF;
    LOOP
        wanted := n - coalesce(cardinality(batch.ids), 0);
        batch := pgherald._together(batch, CASE WHEN has_tenants THEN pgherald._start_in_turns(mark, q, wanted, t, lease, claimer, capped)
            ELSE pgherald._start(mark, q, wanted, 2147483648, t, lease, claimer, capped) END);
        claimed := coalesce(cardinality(batch.ids), 0);
        EXIT WHEN batch.unique_ids IS NULL;
        batch := pgherald._part_twins(q, batch);
        EXIT WHEN cardinality(batch.ids) = claimed;
    END LOOP;

    IF claimed > 0 THEN
        IF pg_client_encoding() <> getdatabaseencoding() THEN
            batch := pgherald._fail_unreadable(q, batch);
        END IF;
        IF claimed > 1 THEN
            batch := pgherald._without(batch, NULL);
        END IF;
        -- With a snapshot from after the heads were locked, which shows arguments that a duplicate has replaced.
        -- width_bucket is a binary search: it spares a join, and so a probe of the index for each job.
        RETURN QUERY SELECT j.id, batch.attempts[width_bucket(j.id, batch.ids)], j.kind, j.args, j.key, j.priority, j.max_attempts,
            j.created_at,
                            j.tenant, j.meta, batch.attempts_left[width_bucket(j.id, batch.ids)]
        FROM pgherald._jobs j WHERE j.id = ANY (batch.ids) ORDER BY j.priority, j.id;
        IF limits.rate IS NOT NULL THEN
            PERFORM pgherald._count_starts(limits, t, claimed);
        END IF;
    END IF;
    -- A new mark costs as much as a small claim, so one is left for about every 50 jobs, and each second.
    -- A key's next job that starts at once leaves nothing for it to skip, unless running jobs are counted.
    IF mark.writer IS NULL OR claimed > 0 AND t + lease < greatest(mark.first_expiry, mark.first_lease)
        OR claimed > 50 * random() AND (batch.priorities IS NOT NULL OR hinted OR limited OR has_tenants)
        OR t - mark.written_at > interval '1 second'
    THEN
        PERFORM pgherald._move_mark(q, batch.priorities, t + lease);
    END IF;

    IF claimed > 0 AND lease < interval '2 seconds' THEN
        PERFORM pgherald._ring('pgherald_scheduler');
    END IF;
    IF paused OR claimed = room THEN
        RETURN;
    ELSIF readied > 0 AND pgherald._has_ready(q) OR more_hints AND claimed < n
        OR capped AND done_ids <> '{}' AND claimed = n
    THEN
        PERFORM pgherald._ring('pgherald_jobs_' || q);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald.claim_jobs(queue text, n int, lease interval DEFAULT '30s', worker text DEFAULT NULL)
RETURNS TABLE (id bigint, attempt int, kind text, args jsonb, key text, priority int, max_attempts int, created_at timestamptz,
               tenant text, meta jsonb, attempts_left int)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM pgherald._exchange(queue, '{}', '{}', n, lease, true, worker);
END $$;

-- claim never gains a column, since programs read them by position.
CREATE OR REPLACE FUNCTION pgherald.claim(queue text, n int, lease interval DEFAULT '30s', worker text DEFAULT NULL)
RETURNS TABLE (id bigint, attempt int, kind text, args jsonb, key text, priority int, max_attempts int, created_at timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT c.id, c.attempt, c.kind, c.args, c.key, c.priority, c.max_attempts, c.created_at
    FROM pgherald._exchange(queue, '{}', '{}', n, lease, true, worker) c;
END $$;

CALL pgherald._publish('claim', 'claim_jobs', '_exchange');
-- _exchange has the other settings, and making them twice would only cost time.
ALTER FUNCTION pgherald.claim RESET ALL SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION pgherald.claim_jobs RESET ALL SET search_path = pg_catalog, pg_temp;
