-- _job_to_change also warns _promote that rows of the queue's backlog may be locked.
CREATE FUNCTION pgherald._job_to_change(wanted bigint) RETURNS pgherald._jobs LANGUAGE plpgsql AS $$
DECLARE
    job pgherald._jobs;
BEGIN
    SELECT * INTO job FROM pgherald._jobs WHERE id = wanted;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'PH002' USING MESSAGE = format('job %s does not exist', coalesce(wanted::text, 'NULL'));
    END IF;
    PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
    RETURN job;
END $$;

-- _unfinished looks in both tables with one snapshot, so it also finds a job that is moving between them.
CREATE FUNCTION pgherald._unfinished(job pgherald._jobs) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id)
        OR EXISTS (SELECT FROM pgherald._heads WHERE id = job.id AND state <> 'revoked');
END $$;

-- _make_way keeps the later jobs of a key that are not running behind a job that comes back.
CREATE FUNCTION pgherald._make_way(job pgherald._jobs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- _promote passes over a key whose next job is locked.
    PERFORM FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id > job.id ORDER BY id LIMIT 1 FOR UPDATE;
    WITH head AS (
        -- CASE leaves the planner only the index of keys.
        DELETE FROM pgherald._heads
        WHERE queue = job.queue AND key = job.key AND CASE WHEN id > job.id THEN state IN ('ready', 'delayed') END
        RETURNING *
    )
    INSERT INTO pgherald._backlog SELECT id, due, priority, attempt, attempts_left, queue, key FROM head;
END $$;

-- cancel returns false if the job had finished.
CREATE FUNCTION pgherald.cancel(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job      pgherald._jobs := pgherald._job_to_change(cancel.id);
    head     pgherald._heads;
    attempts int;
BEGIN
    LOOP
        DELETE FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id RETURNING attempt INTO attempts;
        EXIT WHEN FOUND;
        SELECT * INTO head FROM pgherald._heads WHERE id = job.id AND state <> 'revoked' FOR UPDATE;
        attempts := head.attempt;
        EXIT WHEN FOUND;
        IF NOT pgherald._unfinished(job) THEN
            RETURN false;
        END IF;
    END LOOP;
    IF head.state = 'running' AND job.key IS NOT NULL THEN
        UPDATE pgherald._heads SET state = 'revoked' WHERE id = job.id;
    ELSE
        IF head.id IS NOT NULL THEN
            DELETE FROM pgherald._heads WHERE id = job.id;
        END IF;
        PERFORM pgherald._hint(job.queue, job.key);
    END IF;
    INSERT INTO pgherald._outcomes VALUES (job.id, clock_timestamp(), 'cancelled', attempts, job.queue);
    RETURN true;
END $$;

-- retry gives a failed or cancelled job max_attempts more, and ends the delay of a
-- pending one. It returns false if the job is running or has completed.
CREATE FUNCTION pgherald.retry(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job      pgherald._jobs := pgherald._job_to_change(retry.id);
    t        timestamptz := clock_timestamp();
    head     pgherald._heads;
    attempts int;
BEGIN
    DELETE FROM pgherald._outcomes WHERE id = job.id AND status <> 'completed' RETURNING attempt INTO attempts;
    IF FOUND THEN
        PERFORM pgherald._make_way(job);
        PERFORM pgherald._place(job.id, job.queue, job.key, job.priority, t, attempts, job.max_attempts);
        RETURN true;
    END IF;
    LOOP
        UPDATE pgherald._backlog SET run_at = least(run_at, t) WHERE queue = job.queue AND key = job.key AND id = job.id;
        IF FOUND THEN
            PERFORM pgherald._hint(job.queue, job.key);
            RETURN true;
        END IF;
        UPDATE pgherald._heads SET state = 'ready', due = t WHERE id = job.id AND state::text = 'delayed';
        IF FOUND THEN
            PERFORM pgherald._ring('pgherald_jobs_' || job.queue);
            RETURN true;
        END IF;
        SELECT * INTO head FROM pgherald._heads WHERE id = job.id;
        IF head.state IN ('ready', 'running') OR NOT pgherald._unfinished(job) THEN
            RETURN coalesce(head.state = 'ready', false);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgherald.pause(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_queue(queue);
    INSERT INTO pgherald._paused VALUES (queue) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION pgherald.resume(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_queue(queue);
    DELETE FROM pgherald._paused p WHERE p.queue = resume.queue;
    PERFORM pg_notify('pgherald_jobs_' || queue, '');
END $$;

-- configure changes a setting of one queue or, without one, of all. NULL restores the default.
CREATE FUNCTION pgherald.configure(setting text, value interval, queue text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    known CONSTANT text[] := '{dedupe_window,retry_base,retry_max,keep_completed,keep_cancelled,keep_failed,keep_inbox}';
BEGIN
    IF (setting = ANY (known)) IS NOT TRUE THEN
        PERFORM pgherald._reject('setting', 'one of ' || array_to_string(known, ', '), quote_literal(left(setting, 80)));
    ELSIF value NOT BETWEEN interval '0' AND interval '1000 years' THEN
        PERFORM pgherald._reject('value', 'between 0 and 1000 years', value::text);
    ELSIF queue IS NOT NULL AND pgherald._check_queue(queue) AND setting = 'keep_inbox' THEN
        PERFORM pgherald._reject('queue', 'NULL for keep_inbox', quote_literal(queue));
    END IF;
    IF value IS NULL THEN
        DELETE FROM pgherald._settings s WHERE s.name = setting AND s.queue = coalesce(configure.queue, '');
    ELSE
        INSERT INTO pgherald._settings VALUES (setting, coalesce(queue, ''), value)
        ON CONFLICT ON CONSTRAINT _settings_pkey DO UPDATE SET value = excluded.value;
    END IF;
END $$;

-- _finished_queues lists the queues that have history, at one index probe each.
CREATE FUNCTION pgherald._finished_queues() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    q text := '';
BEGIN
    LOOP
        q := (SELECT queue FROM pgherald._outcomes WHERE queue > q ORDER BY queue LIMIT 1);
        EXIT WHEN q IS NULL;
        RETURN NEXT q;
    END LOOP;
END $$;

-- Counting history costs time in proportion to it; without, completed and cancelled are NULL.
CREATE FUNCTION pgherald.queue_stats(history boolean DEFAULT true)
RETURNS TABLE (queue text, paused boolean, pending bigint, ready bigint, in_progress bigint,
               failed bigint, completed bigint, cancelled bigint, oldest_ready interval)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    t timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    WITH part(queue, pending, ready, running, since) AS (
        SELECT queue, count(*), count(*), 0, min(due) FROM pgherald._heads WHERE state = 'ready' GROUP BY queue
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
        WHERE (SELECT true FROM pgherald._heads h WHERE h.queue = k.queue AND h.key = k.key) IS NULL
          AND (SELECT run_at FROM pgherald._backlog b WHERE b.queue = k.queue AND b.key = k.key ORDER BY id LIMIT 1) <= t
        GROUP BY queue
        UNION ALL
        SELECT queue, 0, 0, 0, NULL FROM (SELECT pgherald._finished_queues() UNION ALL TABLE pgherald._paused) quiet(queue)
    )
    SELECT p.queue, EXISTS (SELECT FROM pgherald._paused WHERE queue = p.queue),
           sum(pending)::bigint, sum(ready)::bigint, sum(running)::bigint,
           (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'failed'),
           CASE WHEN history THEN (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'completed') END,
           CASE WHEN history THEN (SELECT count(*) FROM pgherald._outcomes WHERE queue = p.queue AND status = 'cancelled') END,
           greatest(t - min(since), '0')
    FROM part p GROUP BY p.queue ORDER BY p.queue;
END $$;

CALL pgherald._publish('cancel', 'retry', 'pause', 'resume', 'configure', 'queue_stats');
