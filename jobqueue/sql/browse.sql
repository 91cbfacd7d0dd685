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
    RETURN QUERY SELECT w.predecessor, CASE WHEN w.must_succeed THEN 'after' ELSE 'unique_key' END FROM pgherald._waits w
    WHERE w.id = id AND w.predecessor > 0
      AND (SELECT o.status = 'completed' FROM pgherald._outcomes o WHERE o.id = w.predecessor) IS NOT TRUE LIMIT 99;
END $$;

CALL pgherald._publish('find_jobs', 'job_blockers');
-- No one plan suits every filter, and a rare kind or key is best found by reading the table.
ALTER FUNCTION pgherald.find_jobs SET plan_cache_mode = force_custom_plan SET enable_seqscan = on SET enable_bitmapscan = on;
