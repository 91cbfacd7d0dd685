-- How an attempt goes on, and how it ends.
--
-- A job that is cancelled while it runs leaves a revoked head, which counts for its key, its twins and the limits until the
-- handler has stopped. If a job without a key is retried meanwhile, that head makes room by taking the job's id negated.

-- _end_attempt ends an attempt, and returns false if it does not hold the job. Verdicts:
--   complete, fail (back off and retry), give_up (no retry), expire (retry at once),
--   release (run again after `delay`, and do not count the attempt).
CREATE OR REPLACE FUNCTION pgherald._end_attempt(job bigint, job_attempt int, verdict text, error text, delay interval, result jsonb DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    head record;
    t    timestamptz;
BEGIN
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        SELECT ctid AS tid, * INTO head FROM pgherald._heads WHERE id = job AND attempt = job_attempt FOR UPDATE;
    ELSE
        -- An index scan would predicate-lock a page that other jobs share, and so abort unrelated
        -- handlers. The search for a conflict locks only the row. Without a row it leaves a decoy.
        INSERT INTO pgherald._heads AS h SELECT job, 'infinity', 'delayed', 0, 0, 0, '' WHERE job IS NOT NULL
        ON CONFLICT (id) DO UPDATE SET attempt = h.attempt WHERE h.attempt = job_attempt
        RETURNING ctid AS tid, * INTO head;
    END IF;
    IF head.queue = '' THEN
        DELETE FROM pgherald._heads WHERE ctid = head.tid;
    END IF;
    IF head.state IS NULL OR head.state IN ('ready', 'delayed') THEN
        RETURN CASE WHEN job > 0 THEN pgherald._end_attempt(-job, job_attempt, verdict, error, delay) ELSE false END;
    END IF;
    -- The table is for an attempt that is older than the limit. A serializable read of it could cause conflicts.
    IF head.limited OR head.state = 'revoked' THEN
        PERFORM pgherald._ring('pgherald_jobs_' || head.queue);
    ELSIF current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM pgherald._ring('pgherald_jobs_' || queue) FROM pgherald._limits WHERE queue = head.queue AND max_running IS NOT NULL;
    END IF;
    IF head.tenant IS NOT NULL THEN
        PERFORM pgherald._hint_tenant(head.queue, head.tenant, NULL, NULL);
    END IF;
    IF head.state = 'revoked' THEN
        DELETE FROM pgherald._heads WHERE ctid = head.tid;
        PERFORM pgherald._hint(head.queue, head.key);
        RETURN false;
    END IF;

    t := clock_timestamp();
    IF verdict NOT IN ('complete', 'release') THEN
        INSERT INTO pgherald._errors VALUES (job, t, job_attempt, left(coalesce(error, ''), 8192));
    END IF;
    IF verdict IN ('complete', 'give_up') OR (verdict <> 'release' AND head.attempts_left <= 0) THEN
        DELETE FROM pgherald._heads WHERE ctid = head.tid;
        INSERT INTO pgherald._outcomes
        VALUES (job, t, CASE verdict WHEN 'complete' THEN 'completed'::pgherald._outcome ELSE 'failed' END, job_attempt, head.queue,
                head.started_at, head.worker, result);
        IF head.key IS NOT NULL THEN
            PERFORM pgherald._hint(head.queue, head.key);
        END IF;
        IF pgherald._any_job_has_waited() THEN
            PERFORM pgherald._tell_waiting(head.queue, ARRAY[job]);
        END IF;
        RETURN true;
    END IF;

    IF verdict = 'fail' THEN
        delay := make_interval(secs => (1 - random() / 2) * least(
            extract(epoch FROM pgherald._setting('retry_base', head.queue)) * 2 ^ least(head.back_offs, 60),
            extract(epoch FROM pgherald._setting('retry_max', head.queue))));
    END IF;
    UPDATE pgherald._heads
    SET state = CASE WHEN t + delay > t THEN 'delayed'::pgherald._state ELSE 'ready' END, due = greatest(t + delay, t),
        attempts_left = attempts_left + (verdict = 'release')::int, back_offs = back_offs + (verdict = 'fail')::int
    WHERE ctid = head.tid;
    IF head.tenant IS NOT NULL AND t + delay <= t THEN
        PERFORM pgherald._hint_tenant(head.queue, head.tenant, head.priority, t);
    END IF;
    PERFORM pgherald._announce(head.queue, t + delay, t);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION pgherald._extended(job bigint, job_attempt int, t timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- Being volatile, this takes a snapshot of its own.
    RETURN EXISTS (SELECT FROM pgherald._heartbeats WHERE id = job AND attempt = job_attempt AND deadline > t);
END $$;

-- _fire_timers ends a batch of the delays and leases that are over at t, and returns whether more are.
CREATE OR REPLACE FUNCTION pgherald._fire_timers(q text, t timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    batch   CONSTANT int := 1000;
    mark    pgherald._marks := pgherald._mark(q);
    tids    tid[] := ARRAY(SELECT ctid FROM pgherald._heads
                           WHERE queue = q AND state = 'delayed' AND due BETWEEN least(mark.first_delay, mark.look_back_to) AND t
                             AND (unique_key IS NULL OR xmax = '0' OR pgherald._lock_or_pass_over(ctid, id, attempt))
                           ORDER BY due LIMIT batch FOR UPDATE SKIP LOCKED);
    expired int := 0;
    head    record;
BEGIN
    IF tids <> '{}' THEN
        -- They keep their turns, which may lie behind the mark. A hint for no key moves it back.
        WITH woken AS (UPDATE pgherald._heads SET state = 'ready' WHERE ctid = ANY (tids) RETURNING tenant, priority, due)
        INSERT INTO pgherald._hints (turn, queue, key, tenant, ready_priority, ready_since)
        SELECT clock_timestamp(), q, '', tenant, min(priority), min(due) FROM woken GROUP BY tenant;
        PERFORM pgherald._ring('pgherald_jobs_' || q);
    END IF;
    IF mark.first_expiry > t THEN
        RETURN cardinality(tids) = batch;
    END IF;

    FOR head IN
        SELECT id, attempt FROM pgherald._heads h
        WHERE queue = q AND state IN ('running', 'revoked') AND due <= t
          AND (SELECT deadline > t FROM pgherald._heartbeats b WHERE b.id = h.id AND b.attempt = h.attempt) IS NOT TRUE
        LIMIT batch FOR UPDATE SKIP LOCKED
    LOOP
        expired := expired + 1;
        -- A heartbeat may have committed between the first look and the row lock.
        CONTINUE WHEN pgherald._extended(head.id, head.attempt, t);
        PERFORM pgherald._end_attempt(head.id, head.attempt, 'expire', 'the lease expired: the worker died, hung or lost its connection', '0');
    END LOOP;
    RETURN cardinality(tids) = batch OR expired = batch;
END $$;

CREATE OR REPLACE FUNCTION pgherald._locked(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM pgherald._heads WHERE id = ANY (ids)
                 EXCEPT SELECT * FROM (SELECT id FROM pgherald._heads WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED) free);
END $$;

CREATE OR REPLACE FUNCTION pgherald._require_held(held boolean, id bigint, attempt int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT held THEN
        RAISE SQLSTATE 'PH001' USING MESSAGE = format('attempt %s does not hold job %s', coalesce(attempt::text, 'NULL'), coalesce(id::text, 'NULL')),
            DETAIL = 'The job has finished or was cancelled, or the lease expired.',
            HINT = 'Roll back, and leave the job alone.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald.complete(id bigint, attempt int, result jsonb DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF result IS NOT NULL THEN
        PERFORM pgherald._check_json('result', result);
    END IF;
    IF NOT pgherald._end_attempt(id, attempt, 'complete', NULL, NULL, result) THEN
        PERFORM pgherald._require_held(false, id, attempt);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald.progress(id bigint, attempt int, progress jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    job         ALIAS FOR $1;
    job_attempt ALIAS FOR $2;
BEGIN
    PERFORM pgherald._check_json('progress', progress), pgherald._require_held(
        coalesce((SELECT h.state = 'running' AND h.attempt = job_attempt FROM pgherald._heads h WHERE h.id = job), false), job, job_attempt);
    INSERT INTO pgherald._progress VALUES (job, job_attempt, progress)
    ON CONFLICT ON CONSTRAINT _progress_pkey DO UPDATE SET progress = excluded.progress;
END $$;

CREATE OR REPLACE FUNCTION pgherald.fail(id bigint, attempt int, error text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._require_held(pgherald._end_attempt(id, attempt, 'fail', error, NULL), id, attempt);
END $$;

CREATE OR REPLACE FUNCTION pgherald.give_up(id bigint, attempt int, error text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._require_held(pgherald._end_attempt(id, attempt, 'give_up', error, NULL), id, attempt);
END $$;

CREATE OR REPLACE FUNCTION pgherald.release(id bigint, attempt int, delay interval DEFAULT '0') RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_delay('delay', delay);
    PERFORM pgherald._require_held(pgherald._end_attempt(id, attempt, 'release', NULL, delay), id, attempt);
END $$;

-- _end_attempts returns the attempts that no longer held their jobs.
CREATE OR REPLACE FUNCTION pgherald._end_attempts(ids bigint[], attempts int[], verdicts text[], errors text[], microseconds bigint[])
RETURNS TABLE (id bigint, attempt int) LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
    RETURN QUERY SELECT a.id, a.attempt FROM unnest(ids, attempts, verdicts, errors, microseconds) a(id, attempt, verdict, error, delay)
    WHERE NOT pgherald._end_attempt(a.id, a.attempt, a.verdict, a.error, a.delay * interval '1 microsecond');
END $$;

-- _extend_many returns the attempts that no longer hold their jobs.
CREATE OR REPLACE FUNCTION pgherald._extend_many(ids bigint[], attempts int[], lease interval)
RETURNS TABLE (id bigint, attempt int) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    PERFORM pgherald._check_lease(lease);
    -- The lock keeps expiry away. A head that is locked already is most likely in
    -- its handler's open transaction, which must not hold up the other heartbeats.
    PERFORM FROM pgherald._heads WHERE id = ANY (ids) FOR SHARE SKIP LOCKED;
    RETURN QUERY
    WITH asked AS MATERIALIZED (
        SELECT a.id, a.attempt, (SELECT h.state = 'running' AND h.attempt = a.attempt FROM pgherald._heads h WHERE h.id = a.id) AS held
        FROM unnest(ids, attempts) a(id, attempt)
    ), extended AS (
        INSERT INTO pgherald._heartbeats AS b SELECT id, clock_timestamp() + lease, attempt FROM asked WHERE held
        ON CONFLICT (id, attempt) DO UPDATE SET deadline = greatest(b.deadline, excluded.deadline)
    )
    SELECT id, attempt FROM asked WHERE held IS NOT TRUE;
END $$;

CREATE OR REPLACE FUNCTION pgherald.extend(id bigint, attempt int, lease interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM pgherald._heads h WHERE h.id = extend.id FOR KEY SHARE;
    PERFORM pgherald._require_held(NOT EXISTS (SELECT FROM pgherald._extend_many(ARRAY[id], ARRAY[attempt], lease)), id, attempt);
END $$;

CALL pgherald._publish('complete', 'progress', 'fail', 'give_up', 'release', 'extend', '_end_attempts', '_extend_many', '_locked');
