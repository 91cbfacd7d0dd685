-- The rule that keeps a key from being stranded: a transaction that may leave a key
-- with jobs and no head either adds a hint, or gives it a head under the queue's lock.
-- Hints are consumed only under that lock, with a snapshot taken after it was granted.
-- Whoever holds the lock skips locked rows, and so never waits for an application.

CREATE OR REPLACE FUNCTION pgherald._hint(queue text, key text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF key IS NOT NULL THEN
        INSERT INTO pgherald._hints VALUES (clock_timestamp(), NULL, queue, key);
        -- Always: the caller's snapshot may not show the successor.
        PERFORM pgherald._ring('pgherald_jobs_' || queue);
    END IF;
END $$;

-- _promote gives each of these headless keys its lowest job as head. With a
-- deadline, heads that could start are created running. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._promote(q text, keys text[], turns timestamptz[], deadline timestamptz,
    t timestamptz DEFAULT clock_timestamp(), claimer text DEFAULT NULL, under_limit boolean DEFAULT false,
    OUT started_ids bigint[], OUT started_attempts int[], OUT readied int) LANGUAGE plpgsql AS $$
DECLARE
    soonest timestamptz;
    calm    boolean := pg_try_advisory_xact_lock(1885825126, hashtext(q)); -- then no row is locked
BEGIN
    WITH lowest AS MATERIALIZED (
        SELECT b.*, k.key, coalesce(k.turn, t) AS turn, deadline IS NOT NULL AND b.run_at <= t AS starts,
               calm OR (SELECT true FROM pgherald._backlog WHERE ctid = b.tid FOR UPDATE SKIP LOCKED) AS ours
        FROM (SELECT * FROM unnest(keys, turns) k(key, turn) ORDER BY key COLLATE "C" OFFSET 0) k, -- neighbours share index pages
             LATERAL (SELECT ctid AS tid, id, run_at, priority, attempt, attempts_left
                      FROM pgherald._backlog WHERE queue = q AND key = k.key ORDER BY id LIMIT 1) b
    ), being_cancelled AS (
        -- The cancellation may roll back, so the next job must not overtake.
        INSERT INTO pgherald._hints SELECT t, priority, q, key FROM lowest WHERE ours IS NULL
    ), moved AS (
        DELETE FROM pgherald._backlog WHERE ctid = ANY (ARRAY(SELECT tid FROM lowest WHERE ours))
    ), head AS (
        INSERT INTO pgherald._heads
        SELECT id, CASE WHEN starts THEN deadline ELSE greatest(run_at, turn) END,
               CASE WHEN starts THEN 'running'::pgherald._state WHEN run_at > t THEN 'delayed' ELSE 'ready' END,
               priority, attempt + starts::int, attempts_left - starts::int, q, key,
               0, under_limit, CASE WHEN starts THEN t END, CASE WHEN starts THEN claimer END
        FROM lowest WHERE ours
        RETURNING id, attempt, state, due
    )
    SELECT array_agg(id) FILTER (WHERE state = 'running'), array_agg(attempt) FILTER (WHERE state = 'running'),
           count(*) FILTER (WHERE state = 'ready'), min(due) FILTER (WHERE state = 'delayed')
    INTO started_ids, started_attempts, readied, soonest FROM head;
    IF soonest IS NOT NULL THEN
        PERFORM pgherald._announce(q, soonest, t);
    END IF;
END $$;

-- _drain consumes up to `batch` hints, none later than the horizon, and counts the keys that
-- lacked a head. Hints without a priority may hide an urgent job, so they go first; they are not
-- counted, or they could crowd out new keys. The caller sees to the keys in `spared`. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._drain(q text, batch int, horizon timestamptz, spared text[],
    OUT headless int, OUT readied int, OUT more boolean) LANGUAGE plpgsql AS $$
DECLARE
    tids  tid[] := ARRAY(SELECT ctid FROM pgherald._hints WHERE queue = q AND turn <= horizon
                         ORDER BY priority NULLS FIRST, turn LIMIT batch);
    keys  text[];
    turns timestamptz[];
    first timestamptz;
BEGIN
    more := cardinality(tids) = batch;
    headless := 0;
    readied := 0;
    IF tids <> '{}' THEN
        WITH hint AS (DELETE FROM pgherald._hints WHERE ctid = ANY (tids) RETURNING key, turn, priority)
        SELECT array_agg(key), array_agg(turn), count(priority), min(turn) INTO keys, turns, headless, first
        FROM (SELECT key, min(turn) AS turn, min(priority) AS priority FROM hint GROUP BY key) k
        WHERE key NOT IN (SELECT unnest(spared))
          AND (SELECT true FROM pgherald._heads h WHERE h.queue = q AND h.key = k.key) IS NULL;
    END IF;
    IF keys IS NOT NULL THEN
        readied := (pgherald._promote(q, keys, turns, NULL)).readied;
        PERFORM pgherald._rewind(q, first);
    END IF;
END $$;

-- _drain_for does a claim's share of the hints, and returns how many heads became ready. It
-- stops at about n keys, so that a backlog of keys costs nothing, but reads past any
-- number of repeats, so that a deep key hides nobody. Each hint is read once.
CREATE OR REPLACE FUNCTION pgherald._drain_for(q text, n int, spared text[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    wanted  int := greatest(n, 16);
    batch   int := wanted;
    started timestamptz := clock_timestamp();
    horizon timestamptz := 'infinity';
    readied int := 0;
    drained record;
BEGIN
    LOOP
        drained := pgherald._drain(q, batch, horizon, spared);
        readied := readied + drained.readied;
        wanted := wanted - drained.headless;
        EXIT WHEN NOT drained.more OR n = 0;
        IF wanted <= 0 THEN
            EXIT WHEN readied >= n OR pgherald._count_ready(q, n) = n;
        END IF;
        batch := least(2 * batch, 4000);
        horizon := started; -- or newer hints could keep this loop going
    END LOOP;
    RETURN readied;
END $$;

-- A batch gives up on a head that an application's transaction has locked; the worker
-- then sets aside what _locked names, and goes on with the rest. The caller sees to the jobs that
-- wait for these. The keys of results are "id/attempt".
CREATE OR REPLACE FUNCTION pgherald._complete_many(q text, ids bigint[], attempts int[], results jsonb DEFAULT NULL,
    OUT freed text[], OUT finished bigint[])
LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    t timestamptz := clock_timestamp();
BEGIN
    IF results IS NOT NULL THEN
        PERFORM pgherald._check_json('result', value) FROM jsonb_each(results);
    END IF;
    WITH gone AS (
        -- CASE keeps the planner from making a join of this, or using a partial index.
        DELETE FROM pgherald._heads
        WHERE id = ANY (ids) AND CASE WHEN state IN ('running', 'revoked') AND queue = q
            THEN (id, attempt) IN (SELECT * FROM unnest(ids, attempts)) END
        RETURNING id, attempt, key, state, started_at, worker
    ), recorded AS (
        INSERT INTO pgherald._outcomes
        SELECT id, t, 'completed', attempt, q, started_at, worker, CASE WHEN results IS NOT NULL THEN results->(id || '/' || attempt) END
        FROM gone WHERE state = 'running'
    )
    SELECT array_agg(key) FILTER (WHERE key IS NOT NULL), array_agg(id) FILTER (WHERE state = 'running')
    INTO freed, finished FROM gone;
END $$;

-- _start starts up to n ready heads. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._start(mark pgherald._marks, q text, n int, t timestamptz, lease interval, claimer text, under_limit boolean,
    OUT ids bigint[], OUT attempts int[], OUT priorities int[]) LANGUAGE plpgsql AS $$
BEGIN
    WITH claimed AS (
        UPDATE pgherald._heads SET state = 'running', due = t + lease, attempt = attempt + 1, attempts_left = attempts_left - 1,
            limited = under_limit, started_at = t, worker = claimer
        WHERE ctid = ANY (ARRAY(
            SELECT h.tid FROM pgherald._stretches(mark) s, LATERAL (
                SELECT ctid AS tid FROM pgherald._heads
                WHERE queue = q AND state = 'ready' AND (priority, due, id) >= (s.priority, s.due, s.id) AND priority < s.end_priority
                ORDER BY priority, due, id LIMIT n FOR UPDATE SKIP LOCKED) h
            LIMIT n))
        RETURNING id, attempt, priority
    )
    SELECT array_agg(id), array_agg(attempt), array_agg(priority) INTO ids, attempts, priorities FROM claimed;
END $$;

-- _fail_unreadable fails the attempts whose jobs cannot be sent in the client's encoding, which would
-- fail the whole claim, and returns the others. A worker with another encoding may take the retry.
CREATE OR REPLACE FUNCTION pgherald._fail_unreadable(q text, INOUT ids bigint[], INOUT attempts int[]) LANGUAGE plpgsql AS $$
DECLARE
    job    record;
    sent   bytea;
    failed bigint[];
BEGIN
    FOR job IN SELECT c.*, (SELECT concat(kind, ' ', key, ' ', args) FROM pgherald._jobs WHERE id = c.id) AS text FROM unnest(ids, attempts) c(id, attempt) LOOP
        BEGIN
            sent := convert_to(job.text, pg_client_encoding());
        EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
            PERFORM pgherald._end_attempt(job.id, job.attempt, 'fail', 'the worker''s client_encoding cannot hold the job: ' || SQLERRM, NULL);
            failed := failed || job.id;
        END;
    END LOOP;
    IF failed IS NOT NULL THEN
        SELECT array_agg(id), array_agg(attempt) INTO ids, attempts FROM unnest(ids, attempts) c(id, attempt) WHERE id <> ALL (failed);
        PERFORM pgherald._ring('pgherald_jobs_' || q); -- the worker will take a short claim for an empty queue
    END IF;
END $$;

-- _exchange completes a batch of attempts and claims up to n jobs. A row without a
-- kind is an attempt of the batch that no longer held its job.
CREATE OR REPLACE FUNCTION pgherald._exchange(q text, done_ids bigint[], done_attempts int[], n int, lease interval, timers boolean,
    claimer text DEFAULT NULL, results jsonb DEFAULT NULL)
RETURNS TABLE (id bigint, attempt int, kind text, args jsonb, key text, priority int, max_attempts int, created_at timestamptz)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    t        timestamptz := clock_timestamp();
    freed    text[];
    finished bigint[];
    readied  int := 0;
    promoted record;
    ids      bigint[];
    attempts int[];
    direct   boolean;
    paused   boolean;
    capped   boolean := false; -- by max_running
    hinted   boolean;
    unused   boolean; -- an assignment costs less than PERFORM
    limits   pgherald._limits;
    room     int; -- NULL without limits
    mark     pgherald._marks;
    started  record;
    claimed  int;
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
        SELECT * INTO freed, finished FROM pgherald._complete_many(q, done_ids, done_attempts, results);
        IF cardinality(finished) IS DISTINCT FROM cardinality(done_ids) THEN
            RETURN QUERY SELECT d.id, d.attempt, NULL, NULL::jsonb, NULL, 0, 0, t
            FROM unnest(done_ids, done_attempts) d(id, attempt) WHERE d.id NOT IN (SELECT unnest(finished));
        END IF;
    END IF;
    IF n = 0 AND freed IS NULL THEN
        PERFORM pgherald._tell_waiting(q, finished);
        -- Unconditionally: a claim in flight may still count these jobs as running.
        PERFORM pgherald._ring('pgherald_jobs_' || q) FROM pgherald._limits WHERE queue = q AND max_running IS NOT NULL AND done_ids <> '{}';
        RETURN;
    END IF;

    unused := pg_advisory_xact_lock(1885825125, hashtext(q)) IS NULL;
    mark := pgherald._mark(q);
    t := clock_timestamp();
    SELECT EXISTS (SELECT FROM pgherald._paused WHERE queue = q),
           (SELECT true FROM pgherald._hints WHERE queue = q ORDER BY priority DESC NULLS LAST, turn DESC LIMIT 1), -- the dead are at the front
           timers AND (mark.first_expiry <= t OR EXISTS (
               SELECT FROM pgherald._heads WHERE queue = q AND state = 'delayed' AND due BETWEEN least(mark.first_delay, mark.look_back_to) AND t))
    INTO paused, hinted, timers;
    IF timers THEN
        unused := pgherald._fire_timers(q, t);
        hinted := true;
    END IF;
    IF pgherald._used('pgherald._limits_used') THEN
        SELECT * INTO limits FROM pgherald._limits WHERE queue = q;
        IF FOUND THEN
            room := (pgherald._allowance(limits, clock_timestamp())).room;
            n := least(n, room);
            capped := limits.max_running IS NOT NULL;
        END IF;
    END IF;
    IF paused THEN
        n := 0;
    END IF;
    IF pgherald._used('pgherald._waits_used') THEN
        IF finished IS NOT NULL OR (SELECT true FROM pgherald._rechecks WHERE queue = q ORDER BY at DESC LIMIT 1) THEN
            readied := pgherald._settle_for(q, n, finished);
            hinted := true; -- it may have cancelled a key's head
        END IF;
    END IF;
    IF hinted THEN
        readied := readied + pgherald._drain_for(q, n, freed);
        mark := pgherald._mark(q);
    END IF;

    t := clock_timestamp();
    IF freed IS NOT NULL THEN
        -- With room for every ready head too, successors need not queue: that saves a row version each.
        direct := n >= cardinality(freed) AND pgherald._count_ready(q, n - cardinality(freed) + 1) <= n - cardinality(freed);
        promoted := pgherald._promote(q, freed, NULL, CASE WHEN direct THEN t + lease END, t, claimer, capped);
        ids := promoted.started_ids;
        attempts := promoted.started_attempts;
        readied := readied + promoted.readied;
    END IF;
    started := pgherald._start(mark, q, n - coalesce(cardinality(ids), 0), t, lease, claimer, capped);
    ids := ids || started.ids;
    attempts := attempts || started.attempts;
    claimed := coalesce(cardinality(ids), 0);

    IF claimed > 0 THEN
        IF pg_client_encoding() <> getdatabaseencoding() THEN
            SELECT * INTO ids, attempts FROM pgherald._fail_unreadable(q, ids, attempts);
        END IF;
        IF claimed > 1 THEN
            SELECT array_agg(id), array_agg(attempt) INTO ids, attempts FROM (SELECT * FROM unnest(ids, attempts) c(id, attempt) ORDER BY id) sorted;
        END IF;
        -- With a snapshot from after the heads were locked, which shows arguments that a duplicate has replaced.
        -- width_bucket is a binary search: it spares a join, and so a probe of the index for each job.
        RETURN QUERY SELECT j.id, attempts[width_bucket(j.id, ids)], j.kind, j.args, j.key, j.priority, j.max_attempts, j.created_at
        FROM pgherald._jobs j WHERE j.id = ANY (ids) ORDER BY j.priority, j.id;
        IF limits.rate IS NOT NULL THEN
            PERFORM pgherald._count_starts(limits, t, claimed);
        END IF;
    END IF;
    -- A new mark costs as much as a small claim, so one is left for about every 50 jobs, and each second.
    IF mark.writer IS NULL OR claimed > 0 AND t + lease < greatest(mark.first_expiry, mark.first_lease)
        OR claimed > 50 * random() OR t - mark.written_at > interval '1 second'
    THEN
        PERFORM pgherald._move_mark(q, started.priorities, t + lease);
    END IF;

    IF claimed > 0 AND lease < interval '2 seconds' THEN
        PERFORM pgherald._ring('pgherald_scheduler');
    END IF;
    IF paused OR claimed = room THEN
        RETURN;
    ELSIF readied > 0 AND pgherald._count_ready(q, 1) > 0
        OR capped AND done_ids <> '{}' AND claimed = n
    THEN
        PERFORM pgherald._ring('pgherald_jobs_' || q);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald.claim(queue text, n int, lease interval DEFAULT '30s', worker text DEFAULT NULL)
RETURNS TABLE (id bigint, attempt int, kind text, args jsonb, key text, priority int, max_attempts int, created_at timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM pgherald._exchange(queue, '{}', '{}', n, lease, true, worker);
END $$;

CALL pgherald._publish('claim', '_exchange');
-- _exchange has the other settings, and making them twice would only cost time.
ALTER FUNCTION pgherald.claim RESET ALL SET search_path = pg_catalog, pg_temp;
