CREATE OR REPLACE VIEW pgherald.jobs AS
SELECT s.id, s.queue, s.kind, s.args, s.key, s.status, s.attempt, s.max_attempts, s.priority,
       coalesce((SELECT jsonb_agg(jsonb_build_object('attempt', e.attempt, 'at', e.at, 'error', e.error) ORDER BY e.attempt, e.at)
                 FROM pgherald._errors e WHERE e.id = s.id), '[]') AS errors,
       s.created_at, s.run_at, s.finished_at, s.started_at, s.worker, s.result,
       (SELECT p.progress FROM pgherald._progress p WHERE p.id = s.id ORDER BY p.attempt DESC LIMIT 1) AS progress,
       (SELECT o.unique_key FROM pgherald._options o WHERE o.id = s.id) AS unique_key,
       (SELECT o.after FROM pgherald._options o WHERE o.id = s.id) AS after,
       s.tenant, s.meta, coalesce((SELECT o.if_failed FROM pgherald._options o WHERE o.id = s.id), 'wait') AS if_failed, s.attempts_left,
       (SELECT a.name FROM pgherald._awaits a WHERE s.delayed AND a.id = s.id AND a.attempt = s.attempt LIMIT 1) AS awaited_signal,
       s.waits AND EXISTS (
           SELECT FROM pgherald._waits w WHERE w.id = s.id AND w.must_succeed AND w.if_failed IS NULL
             AND (SELECT o.status = 'failed' FROM pgherald._outcomes o WHERE o.id = w.predecessor)) AS blocked
FROM (
    SELECT j.id, b.queue, j.kind, j.args, b.key, 'pending' AS status, b.attempt, j.max_attempts, j.priority,
           j.created_at, coalesce(nullif(b.run_at, 'infinity'), j.run_at) AS run_at, NULL::timestamptz AS finished_at,
           NULL::timestamptz AS started_at, NULL AS worker, NULL::jsonb AS result,
           j.tenant, j.meta, b.attempts_left, false AS delayed, b.run_at = 'infinity' AS waits
    FROM pgherald._backlog b JOIN pgherald._jobs j USING (queue, key, id)
    UNION ALL
    SELECT j.id, h.queue, j.kind, j.args, h.key,
           CASE h.state WHEN 'running' THEN 'in_progress' ELSE 'pending' END, h.attempt, j.max_attempts, j.priority,
           j.created_at, CASE WHEN h.state = 'running' OR h.due = 'infinity' THEN j.run_at
               ELSE h.due END, NULL, h.started_at, h.worker, NULL,
           j.tenant, j.meta, h.attempts_left, h.state = 'delayed', h.due = 'infinity'
    FROM pgherald._heads h JOIN pgherald._jobs j USING (id) WHERE h.state <> 'revoked'
    -- A branch per outcome lets a filter on status skip the others and use the index.
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'completed', o.attempt, j.max_attempts, j.priority,
           j.created_at, j.run_at, o.finished_at, o.started_at, o.worker, o.result, j.tenant, j.meta, 0, false, false
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'completed'
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'failed', o.attempt, j.max_attempts, j.priority,
           j.created_at, j.run_at, o.finished_at, o.started_at, o.worker, o.result, j.tenant, j.meta, 0, false, false
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'failed'
    UNION ALL
    SELECT j.id, o.queue, j.kind, j.args, j.key, 'cancelled', o.attempt, j.max_attempts, j.priority,
           j.created_at, j.run_at, o.finished_at, o.started_at, o.worker, o.result, j.tenant, j.meta, 0, false, false
    FROM pgherald._outcomes o JOIN pgherald._jobs j USING (id) WHERE o.status = 'cancelled'
) s;

-- _finished_queues lists the queues that have history, at one index probe each.
CREATE OR REPLACE FUNCTION pgherald._finished_queues() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    q text := '';
BEGIN
    LOOP
        q := (SELECT queue FROM pgherald._outcomes WHERE queue > q ORDER BY queue LIMIT 1);
        EXIT WHEN q IS NULL;
        RETURN NEXT q;
    END LOOP;
END $$;

-- _blocked_jobs returns the jobs that wait for a failed one, and will until somebody retries or deletes that.
CREATE OR REPLACE FUNCTION pgherald._blocked_jobs() RETURNS TABLE (id bigint, queue text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT DISTINCT id, queue FROM pgherald._waits WHERE must_succeed AND if_failed IS NULL AND predecessor = ANY (ARRAY(
        SELECT o.id FROM pgherald._finished_queues() q,
            LATERAL (SELECT id FROM pgherald._outcomes WHERE queue = q AND status = 'failed' OFFSET 0) o));
END $$;

-- Counting history costs time in proportion to it; without, completed and cancelled are NULL.
CREATE OR REPLACE FUNCTION pgherald.queue_stats(history boolean DEFAULT true)
RETURNS TABLE (queue text, paused boolean, pending bigint, ready bigint, in_progress bigint,
               failed bigint, completed bigint, cancelled bigint, oldest_ready interval, waiting bigint, blocked bigint, suspended bigint)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    t timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    WITH part(queue, pending, ready, running, since) AS (
        SELECT queue, count(*), count(*), 0, min(due) FROM pgherald._heads WHERE state = 'ready' AND tenant IS NULL GROUP BY queue
        UNION ALL
        SELECT queue, count(*), count(*), 0, min(due) FROM pgherald._heads WHERE state = 'ready' AND tenant IS NOT NULL GROUP BY queue
        UNION ALL
        SELECT queue, count(*) FILTER (WHERE state = 'delayed'), count(*) FILTER (WHERE state = 'delayed' AND due <= t),
               count(*) FILTER (WHERE state = 'running'), min(due) FILTER (WHERE state = 'delayed' AND due <= t)
        FROM pgherald._heads WHERE state <> 'ready' GROUP BY queue
        UNION ALL
        SELECT queue, count(*), 0, 0, NULL FROM pgherald._backlog GROUP BY queue
        UNION ALL
        -- Keys that the next claim will give a ready head.
        SELECT queue, 0, count(*), 0, min(turn)
        FROM (SELECT queue, key, min(turn) AS turn FROM pgherald._hints GROUP BY queue, key) k
        WHERE (SELECT true FROM pgherald._heads h WHERE h.queue = k.queue AND h.key = k.key LIMIT 1) IS NULL
          AND (SELECT run_at FROM pgherald._backlog b WHERE b.queue = k.queue AND b.key = k.key ORDER BY id LIMIT 1) <= t
        GROUP BY queue
        UNION ALL
        SELECT queue, 0, 0, 0, NULL FROM (SELECT pgherald._finished_queues() UNION ALL TABLE pgherald._paused
            UNION ALL SELECT queue FROM pgherald._limits) quiet(queue)
    ), blocked AS MATERIALIZED (
        SELECT queue, count(*) AS n FROM pgherald._blocked_jobs() GROUP BY queue
    ), waiting AS MATERIALIZED (
        SELECT queue, count(DISTINCT id) AS n FROM pgherald._waits WHERE id > 0 AND must_succeed GROUP BY queue
    )
    SELECT p.queue, EXISTS (SELECT FROM pgherald._paused WHERE queue = p.queue),
           sum(pending)::bigint, sum(ready)::bigint, sum(running)::bigint,
           (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'failed'),
           CASE WHEN history THEN (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'completed') END,
           CASE WHEN history THEN (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'cancelled') END,
           greatest(t - min(since), '0'),
           coalesce((SELECT n FROM waiting WHERE queue = p.queue), 0) - coalesce((SELECT n FROM blocked WHERE queue = p.queue), 0),
           coalesce((SELECT n FROM blocked WHERE queue = p.queue), 0),
           (SELECT count(*) FROM pgherald._awaits a WHERE queue = p.queue
              AND (SELECT state = 'delayed' AND attempt = a.attempt FROM pgherald._heads WHERE id = a.id))
    FROM part p GROUP BY p.queue ORDER BY p.queue;
END $$;

-- tenant_stats returns the n tenants of the queue that have the most unfinished jobs.
-- held_by is 'max_running' or 'rate' if a claim found it so.
CREATE OR REPLACE FUNCTION pgherald.tenant_stats(queue text, n int DEFAULT 100)
RETURNS TABLE (tenant text, pending bigint, in_progress bigint, held_by text, max_running int, rate int, per interval)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    q ALIAS FOR $1;
BEGIN
    IF pgherald._check_queue(q) AND n < 0 THEN
        PERFORM pgherald._reject('n', '0 or more', n::text);
    END IF;
    RETURN QUERY SELECT s.*, (
        SELECT CASE WHEN opens_at = 'infinity' THEN 'max_running' WHEN opens_at > clock_timestamp() THEN 'rate' END
        FROM pgherald._tenants WHERE tenant = s.tenant AND queue = q), l.*
    FROM (
        SELECT tenant, count(*) FILTER (WHERE state < 'running') AS pending, count(*) FILTER (WHERE state = 'running') AS in_progress
        FROM (SELECT tenant, state FROM pgherald._heads WHERE tenant IS NOT NULL AND queue = q
              UNION ALL SELECT tenant, 'delayed' FROM pgherald._backlog WHERE tenant IS NOT NULL AND queue = q) unfinished
        GROUP BY tenant ORDER BY count(*) DESC, tenant LIMIT n) s
    LEFT JOIN LATERAL (
        SELECT max_running, rate, per FROM pgherald._tenant_limits WHERE queue = q AND tenant IN (s.tenant, '')
        ORDER BY tenant DESC LIMIT 1) l ON true
    ORDER BY s.pending + s.in_progress DESC, s.tenant;
END $$;

-- _finished_since sums up, for the metrics, the jobs that have finished within the period and that the snapshot `seen` did not show.
-- A bucket is the number of bounds below a duration, or -1 without one.
CREATE OR REPLACE FUNCTION pgherald._finished_since(period interval, seen pg_snapshot, bounds float8[])
RETURNS TABLE (queue text, kind text, status text, run_bucket int, wait_bucket int, count bigint, run_seconds float8, wait_seconds float8)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    latest CONSTANT bigint := pg_snapshot_xmax(pg_current_snapshot())::text;
BEGIN
    RETURN QUERY SELECT queue, kind, status::text, coalesce(width_bucket(run, bounds), -1), coalesce(width_bucket(wait, bounds), -1),
        count(*), coalesce(sum(run), 0), coalesce(sum(wait), 0)
    FROM (
        SELECT q AS queue, j.kind, status,
               CASE WHEN status <> 'cancelled' THEN date_part('epoch', o.finished_at - o.started_at) END AS run,
               CASE WHEN o.attempt = 1 THEN date_part('epoch',
                   o.started_at - least(greatest(j.run_at, j.created_at), o.started_at)) END AS wait
        FROM pgherald._finished_queues() q, unnest(enum_range(NULL::pgherald._outcome)) ended(status), LATERAL (
            SELECT id, attempt, started_at, finished_at FROM pgherald._outcomes
            WHERE queue = q AND status = ended.status AND finished_at >= now() - period
              -- xmin lacks the epoch that a snapshot counts with.
              AND pg_visible_in_snapshot((latest - ((latest - xmin::text::bigint) & 4294967295))::text::xid8, seen) IS NOT TRUE OFFSET 0) o,
            LATERAL (SELECT kind, run_at, created_at FROM pgherald._jobs WHERE id = o.id OFFSET 0) j
        OFFSET 0) finished
    GROUP BY 1, 2, 3, 4, 5;
END $$;

CALL pgherald._publish('queue_stats', 'tenant_stats', '_finished_since');
