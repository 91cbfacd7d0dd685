-- find_jobs returns the ids of the newest n jobs that match, or with a NULL n of all. A NULL filter matches
-- everything. The view jobs gives the same, but reads every match before it can give the first.
-- Two more values of status pick out pending jobs: 'blocked' by a failed predecessor, and 'suspended' until a signal.
CREATE OR REPLACE FUNCTION pgherald.find_jobs(queue text DEFAULT NULL, status text DEFAULT NULL, kind text DEFAULT NULL,
    key text DEFAULT NULL, before bigint DEFAULT NULL, n int DEFAULT 50, tenant text DEFAULT NULL)
RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
BEGIN
    IF n < 0 THEN
        PERFORM pgherald._reject('n', '0 or more', n::text);
    END IF;
    -- Without a kind or a key the planner drops the outer joins.
    IF status IS NULL THEN
        RETURN QUERY SELECT j.id FROM pgherald._jobs j
        WHERE (before IS NULL OR j.id < before) AND (queue IS NULL OR j.queue = queue)
          AND (kind IS NULL OR j.kind = kind) AND (key IS NULL OR j.key = key) AND (tenant IS NULL OR j.tenant = tenant)
        ORDER BY j.id DESC LIMIT n;
    ELSIF status IN ('completed', 'failed', 'cancelled') THEN
        RETURN QUERY SELECT o.id FROM pgherald._outcomes o LEFT JOIN pgherald._jobs j ON j.id = o.id
        WHERE o.status = CASE status WHEN 'completed' THEN 'completed'::pgherald._outcome WHEN 'failed' THEN 'failed' ELSE 'cancelled' END
          AND (before IS NULL OR o.id < before) AND (queue IS NULL OR o.queue = queue)
          AND (kind IS NULL OR j.kind = kind) AND (key IS NULL OR j.key = key) AND (tenant IS NULL OR j.tenant = tenant)
        ORDER BY o.id DESC LIMIT n;
    ELSIF status IN ('pending', 'in_progress') THEN
        RETURN QUERY (
            SELECT h.id FROM pgherald._heads h LEFT JOIN pgherald._jobs j ON j.id = h.id
            WHERE CASE status WHEN 'pending' THEN h.state NOT IN ('running', 'revoked') ELSE h.state = 'running' END
              AND (before IS NULL OR h.id < before) AND (queue IS NULL OR h.queue = queue)
              AND (kind IS NULL OR j.kind = kind) AND (key IS NULL OR h.key = key) AND (tenant IS NULL OR h.tenant = tenant)
            ORDER BY h.id DESC LIMIT n
        ) UNION ALL (
            SELECT b.id FROM pgherald._backlog b LEFT JOIN pgherald._jobs j ON j.id = b.id
            WHERE status = 'pending' AND (before IS NULL OR b.id < before) AND (queue IS NULL OR b.queue = queue)
              AND (kind IS NULL OR j.kind = kind) AND (key IS NULL OR b.key = key) AND (tenant IS NULL OR b.tenant = tenant)
            ORDER BY b.id DESC LIMIT n
        ) ORDER BY 1 DESC LIMIT n;
    ELSIF status IN ('blocked', 'suspended') THEN
        RETURN QUERY SELECT j.id FROM pgherald._jobs j WHERE j.id = ANY (ARRAY(
            SELECT b.id FROM pgherald._blocked_jobs() b WHERE status = 'blocked'
            UNION ALL
            SELECT a.id FROM pgherald._awaits a JOIN pgherald._heads h USING (id, attempt)
            WHERE status = 'suspended' AND h.state = 'delayed'))
          AND (before IS NULL OR j.id < before) AND (queue IS NULL OR j.queue = queue)
          AND (kind IS NULL OR j.kind = kind) AND (key IS NULL OR j.key = key) AND (tenant IS NULL OR j.tenant = tenant)
        ORDER BY j.id DESC LIMIT n;
    ELSE
        PERFORM pgherald._reject('status', 'one of pending, in_progress, completed, failed, cancelled, blocked, suspended',
                                 quote_literal(left(status, 80)));
    END IF;
END $$;

-- job_blockers returns up to 100 jobs for which a pending job waits, and whether by after, key or unique_key.
-- Of those that it waits for by after, the failed ones come first.
CREATE OR REPLACE FUNCTION pgherald.job_blockers(id bigint) RETURNS TABLE (blocker bigint, reason text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
DECLARE
    job pgherald._jobs;
BEGIN
    SELECT * INTO job FROM pgherald._jobs j WHERE j.id = id;
    IF EXISTS (SELECT FROM pgherald._backlog b WHERE b.queue = job.queue AND b.key = job.key AND b.id = id) THEN
        RETURN QUERY SELECT first.id, 'key'::text
        FROM (SELECT coalesce((SELECT h.id FROM pgherald._heads h WHERE h.queue = job.queue AND h.key = job.key LIMIT 1),
                              (SELECT min(b.id) FROM pgherald._backlog b WHERE b.queue = job.queue AND b.key = job.key))) first(id)
        WHERE first.id <> id;
    END IF;
    -- A wait outlasts its predecessor until the next claim.
    RETURN QUERY SELECT w.predecessor, CASE WHEN w.must_succeed THEN 'after' ELSE 'unique_key' END
    FROM pgherald._waits w LEFT JOIN LATERAL (SELECT o.status FROM pgherald._outcomes o WHERE o.id = w.predecessor OFFSET 0) ended ON true
    WHERE w.id = id AND w.predecessor > 0 AND ended.status IS DISTINCT FROM 'completed'
    ORDER BY ended.status IS DISTINCT FROM 'failed', w.predecessor LIMIT 99;
END $$;

-- _failed_blocker returns a failed job that keeps this one from starting, through any chain of waits and keys.
-- It looks at the nearest 2000.
CREATE OR REPLACE FUNCTION pgherald._failed_blocker(job bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE reached(id) AS (SELECT job UNION SELECT b.blocker FROM reached r, pgherald.job_blockers(r.id) b)
        SELECT id FROM (SELECT id FROM reached LIMIT 2000) near
        WHERE id <> job AND (SELECT status = 'failed' FROM pgherald._outcomes WHERE id = near.id) LIMIT 1);
END $$;

-- _cancelled_with returns the other jobs that are cancelled if these are cancelled or deleted. It mirrors _cancel_waiting.
CREATE OR REPLACE FUNCTION pgherald._cancelled_with(ids bigint[]) RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        WITH RECURSIVE lost(id, by_failure) AS (
            SELECT id, pgherald._status(id) IN ('failed', 'abandoned') FROM unnest(ids) given(id)
            WHERE CASE WHEN (SELECT true FROM pgherald._waits WHERE predecessor = given.id LIMIT 1)
                       THEN pgherald._status(id) <> 'completed' END
            UNION
            SELECT w.id, l.by_failure FROM lost l, LATERAL (
                SELECT id FROM pgherald._waits
                WHERE predecessor = l.id AND must_succeed AND (l.by_failure AND if_failed = 'run') IS NOT TRUE OFFSET 0) w)
        SELECT id FROM lost EXCEPT SELECT unnest(ids);
END $$;

CREATE OR REPLACE FUNCTION pgherald._count_cancelled_with(ids bigint[]) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM pgherald._cancelled_with(ids));
END $$;

CREATE OR REPLACE FUNCTION pgherald._count_waiters(job bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM pgherald._waits WHERE predecessor = job AND must_succeed);
END $$;

-- _job_relations has what the console shows of the jobs before and after one.
CREATE OR REPLACE FUNCTION pgherald._job_relations(job bigint)
RETURNS TABLE (waits_for_total bigint, failed_blocker bigint, waiters bigint[], waiters_total bigint, cancels bigint, newest_cancelled bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT
        (SELECT count(*) FROM (
            SELECT blocker FROM pgherald.job_blockers(job) WHERE reason = 'key'
            UNION
            SELECT predecessor FROM pgherald._waits w WHERE id = job AND predecessor > 0
              AND (SELECT status = 'completed' FROM pgherald._outcomes WHERE id = w.predecessor) IS NOT TRUE) blockers),
        pgherald._failed_blocker(job),
        ARRAY(SELECT id FROM pgherald._waits WHERE predecessor = job AND must_succeed ORDER BY id LIMIT 100),
        pgherald._count_waiters(job),
        count(*), coalesce(max(cancelled), 0)
    FROM pgherald._cancelled_with(ARRAY[job]) cancelled;
END $$;

-- _sight_jobs returns the jobs that match a filter of find_jobs and have one of the statuses, as _change_job wants them.
-- The status 'scheduled' picks the pending jobs that wait for a time. n bounds each status to its newest, unless it is NULL.
-- lost has the predecessors that forbid a retry, unless they are retried first.
CREATE OR REPLACE FUNCTION pgherald._sight_jobs(statuses text[], of_queue text, of_status text, of_kind text, of_key text, before bigint,
    of_tenant text, n int) RETURNS TABLE (id bigint, status text, attempt int, waiters bigint, newest bigint, lost bigint[])
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    wanted text;
    stored text;
    ids    bigint[];
    latest bigint := (SELECT max(id) FROM pgherald._jobs);
BEGIN
    PERFORM pgherald.find_jobs(status => of_status, n => 0); -- rejects an unknown status
    FOREACH wanted IN ARRAY statuses LOOP
        stored := replace(wanted, 'scheduled', 'pending');
        CONTINUE WHEN stored <> CASE WHEN of_status IN ('blocked', 'suspended') THEN 'pending' ELSE of_status END;
        ids := ARRAY(SELECT pgherald.find_jobs(of_queue, coalesce(of_status, stored), of_kind, of_key, before, n, of_tenant));
        IF wanted = 'scheduled' THEN
            -- The view decides, but costs too much to ask about every pending job.
            ids := ARRAY(SELECT unnest(ids) INTERSECT (
                SELECT id FROM pgherald._heads WHERE state = 'delayed' AND due > now()
                UNION ALL SELECT id FROM pgherald._backlog WHERE run_at > now()));
            ids := ARRAY(SELECT job FROM unnest(ids) job WHERE (
                SELECT run_at > now() AND awaited_signal IS NULL AND NOT blocked FROM pgherald.jobs WHERE id = job AND status = 'pending')
                AND NOT pgherald._sleeps(job));
        END IF;
        RETURN QUERY SELECT job, wanted,
            CASE WHEN stored IN ('pending', 'in_progress') THEN 0 ELSE (SELECT attempt FROM pgherald._outcomes WHERE id = job) END,
            waiting, CASE WHEN waiting > 0 THEN latest ELSE 0 END,
            CASE WHEN stored IN ('failed', 'cancelled') THEN ARRAY(
                SELECT p FROM (SELECT after, if_failed FROM pgherald._options WHERE id = job OFFSET 0) options, unnest(after) p
                WHERE pgherald._verdict(pgherald._status(p), if_failed) = 'lost') END
        FROM unnest(ids) job, LATERAL (SELECT count(*) FROM pgherald._waits WHERE predecessor = job AND must_succeed) w(waiting);
    END LOOP;
END $$;

-- _change_job retries, cancels or deletes a job. It returns NULL, and does nothing, unless the job is as somebody saw it: in that status,
-- ended by that attempt if it has ended, with no more jobs that wait for it, and with none newer than seen_newest that would
-- be cancelled with it. A NULL is not compared.
CREATE OR REPLACE FUNCTION pgherald._change_job(action text, wanted bigint, seen_status text, seen_attempt int, seen_waiters bigint,
    seen_newest bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job pgherald._jobs := pgherald._job_to_change(wanted);
BEGIN
    -- The lock keeps the job as it is until the change.
    IF seen_status IN ('completed', 'failed', 'cancelled') THEN
        PERFORM FROM pgherald._outcomes
        WHERE id = wanted AND status::text = seen_status AND attempt = coalesce(seen_attempt, attempt) FOR UPDATE;
    ELSIF seen_status = 'in_progress' THEN
        PERFORM FROM pgherald._heads WHERE id = wanted AND state::text = 'running' FOR UPDATE;
    ELSE
        PERFORM WHERE CASE WHEN seen_status IS NULL THEN true ELSE pgherald._lock_pending(job) END;
    END IF;
    IF NOT FOUND OR action <> 'retry' AND pgherald._count_waiters(wanted) > seen_waiters THEN
        RETURN NULL;
    END IF;
    IF action <> 'retry' AND seen_waiters > 0
        AND EXISTS (SELECT FROM pgherald._cancelled_with(ARRAY[wanted]) cancelled WHERE cancelled > seen_newest) THEN
        RETURN NULL;
    END IF;
    CASE action
        WHEN 'retry' THEN RETURN pgherald.retry(wanted);
        WHEN 'cancel' THEN RETURN pgherald.cancel(wanted);
        WHEN 'delete' THEN RETURN pgherald.delete_job(wanted);
    END CASE;
END $$;

-- _lock_limits keeps others from changing any queue's limits until the transaction ends. Claims go on.
CREATE OR REPLACE FUNCTION pgherald._lock_limits() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE pgherald._limits IN SHARE ROW EXCLUSIVE MODE;
END $$;

CALL pgherald._publish('find_jobs', 'job_blockers', '_failed_blocker', '_count_cancelled_with', '_job_relations', '_sight_jobs',
                       '_change_job', '_lock_limits');
-- No one plan suits every filter, and a rare kind or key is best found by reading the table.
ALTER FUNCTION pgherald.find_jobs SET plan_cache_mode = force_custom_plan SET enable_seqscan = on SET enable_bitmapscan = on;
