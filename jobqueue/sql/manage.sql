-- _prepare_to_change takes the job's unique key before its rows, as enqueue does.
-- It also warns _promote that rows of the backlog may be locked.
CREATE OR REPLACE FUNCTION pgherald._prepare_to_change(job pgherald._jobs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._take_unique_key(job.queue, unique_key), pgherald._flush_amendments(id)
    FROM pgherald._options WHERE id = job.id AND unique_key IS NOT NULL;
    PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
    PERFORM pg_current_xact_id(); -- before the clock is read: see marks.sql
END $$;

CREATE OR REPLACE FUNCTION pgherald._job_to_change(wanted bigint) RETURNS pgherald._jobs LANGUAGE plpgsql AS $$
DECLARE
    job pgherald._jobs;
BEGIN
    SELECT * INTO job FROM pgherald._jobs WHERE id = wanted;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'PH002' USING MESSAGE = format('job %s does not exist', coalesce(wanted::text, 'NULL'));
    END IF;
    PERFORM pgherald._prepare_to_change(job);
    RETURN job;
END $$;

-- _unfinished looks in both tables with one snapshot, so it also finds a job that is moving between them.
CREATE OR REPLACE FUNCTION pgherald._unfinished(job pgherald._jobs) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id)
        OR EXISTS (SELECT FROM pgherald._heads WHERE id = job.id AND state <> 'revoked');
END $$;

-- _pending is like _unfinished, but false for a running job.
CREATE OR REPLACE FUNCTION pgherald._pending(job pgherald._jobs) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id)
        OR EXISTS (SELECT FROM pgherald._heads WHERE id = job.id AND state::text IN ('ready', 'delayed'));
END $$;

-- _make_way keeps the later jobs of a key that are neither running nor under way behind a job that comes back.
CREATE OR REPLACE FUNCTION pgherald._make_way(job pgherald._jobs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- _promote passes over a key whose next job is locked.
    PERFORM FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id > job.id ORDER BY id LIMIT 1 FOR UPDATE;
    PERFORM pgherald._demote(id) FROM (
        -- CASE leaves the planner only the index of keys.
        SELECT id FROM pgherald._heads WHERE queue = job.queue AND key = job.key
          AND CASE WHEN id > job.id AND state IN ('ready', 'delayed') THEN NOT pgherald._under_way(id) END LIMIT 1 FOR UPDATE) head;
END $$;

-- _withdraw cancels one job, and returns false if it had finished, or is running and must not be.
-- cause is the predecessor that is the reason: by_failure, or else because it is lost.
CREATE OR REPLACE FUNCTION pgherald._withdraw(job pgherald._jobs, even_running boolean, cause bigint, by_failure boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    head     pgherald._heads;
    attempts int;
BEGIN
    LOOP
        DELETE FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id RETURNING attempt INTO attempts;
        EXIT WHEN FOUND;
        SELECT * INTO head FROM pgherald._heads WHERE id = job.id AND state <> 'revoked' AND (even_running OR state <> 'running') FOR UPDATE;
        attempts := head.attempt;
        EXIT WHEN FOUND;
        IF NOT (CASE WHEN even_running THEN pgherald._unfinished(job) ELSE pgherald._pending(job) END) THEN
            RETURN false;
        END IF;
    END LOOP;
    IF head.state = 'running' AND (coalesce(head.key, head.unique_key, head.tenant) IS NOT NULL
        OR EXISTS (SELECT FROM pgherald._limits WHERE queue = job.queue AND max_running IS NOT NULL))
    THEN
        UPDATE pgherald._heads SET state = 'revoked' WHERE id = job.id;
    ELSE
        IF head.id IS NOT NULL THEN
            DELETE FROM pgherald._heads WHERE id = job.id;
        END IF;
        PERFORM pgherald._hint(job.queue, job.key);
    END IF;
    INSERT INTO pgherald._outcomes
    VALUES (job.id, clock_timestamp(), 'cancelled', attempts, job.queue, head.started_at, head.worker, NULL, nullif(by_failure, false));
    IF cause IS NOT NULL THEN
        INSERT INTO pgherald._errors VALUES (job.id, clock_timestamp(), attempts, format('job %s, which it waited for, %s', cause,
            CASE WHEN by_failure THEN 'failed, or was cancelled by a failure' ELSE 'was cancelled or deleted, or never committed' END));
    END IF;
    DELETE FROM pgherald._waits WHERE id = job.id;
    DELETE FROM pgherald._awaits WHERE id = job.id;
    PERFORM pgherald._tell_waiting(job.queue, ARRAY[job.id]);
    RETURN true;
END $$;

-- _cancel_waiting cancels what waits for a lost job, however indirectly. Rechecks would do so too, but only after the commit.
CREATE OR REPLACE FUNCTION pgherald._cancel_waiting(lost bigint, by_failure boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    causes bigint[] := ARRAY[lost];
    next   int := 1;
    job    pgherald._jobs;
BEGIN
    WHILE next <= cardinality(causes) LOOP
        FOR job IN
            SELECT j.* FROM pgherald._waits w, LATERAL (SELECT * FROM pgherald._jobs WHERE id = w.id OFFSET 0) j
            WHERE w.predecessor = causes[next] AND w.must_succeed AND (by_failure AND w.if_failed = 'run') IS NOT TRUE ORDER BY w.id
        LOOP
            PERFORM pgherald._prepare_to_change(job);
            IF pgherald._withdraw(job, false, causes[next], by_failure) THEN
                causes := causes || job.id;
            END IF;
        END LOOP;
        next := next + 1;
    END LOOP;
END $$;

-- cancel returns false if the job had finished.
CREATE OR REPLACE FUNCTION pgherald.cancel(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pgherald._withdraw(pgherald._job_to_change(id), true, NULL, false) THEN
        RETURN false;
    END IF;
    PERFORM pgherald._cancel_waiting(id, false);
    RETURN true;
END $$;

-- _forget removes finished jobs of one queue and outcome, whose rows in _outcomes the caller has locked.
CREATE OR REPLACE FUNCTION pgherald._forget(q text, outcome pgherald._outcome, ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unique_keys text[];
    read        bigint[];
BEGIN
    IF outcome = 'completed' THEN
        INSERT INTO pgherald._forgotten
        SELECT min(id), clock_timestamp(), range_agg(int8range(id, id, '[]')) FROM unnest(ids) id GROUP BY id >> 10 ON CONFLICT DO NOTHING;
        INSERT INTO pgherald._kept_results SELECT id, result FROM pgherald._outcomes
        WHERE id = ANY (ARRAY(SELECT DISTINCT predecessor FROM pgherald._readers WHERE predecessor = ANY (ids))) AND result IS NOT NULL;
    ELSE
        INSERT INTO pgherald._removed SELECT id, clock_timestamp(), outcome = 'failed' OR by_failure FROM pgherald._outcomes
        WHERE id = ANY (ids)
        ON CONFLICT DO NOTHING;
    END IF;
    DELETE FROM pgherald._outcomes WHERE id = ANY (ids);
    DELETE FROM pgherald._errors WHERE id = ANY (ids);
    DELETE FROM pgherald._jobs WHERE id = ANY (ids);
    DELETE FROM pgherald._awaits WHERE id = ANY (ids);
    DELETE FROM pgherald._steps WHERE id = ANY (ids);
    DELETE FROM pgherald._progress WHERE ctid = ANY (ARRAY(SELECT ctid FROM pgherald._progress WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED));
    WITH gone AS (
        DELETE FROM pgherald._options WHERE id = ANY (ids) RETURNING id, unique_key, after
    ), readers AS (
        DELETE FROM pgherald._readers WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM pgherald._readers WHERE predecessor = p AND id = g.id) FROM gone g, unnest(after) p))
            RETURNING predecessor
    )
    SELECT array_agg(unique_key), ARRAY(TABLE readers) INTO unique_keys, read FROM gone WHERE unique_key IS NOT NULL;
    DELETE FROM pgherald._kept_results k
    WHERE id = ANY (read) AND (SELECT true FROM pgherald._readers WHERE predecessor = k.id LIMIT 1) IS NULL;
    PERFORM pgherald._forget_unique_keys(q, unique_keys) WHERE unique_keys IS NOT NULL;
    IF outcome <> 'completed' THEN
        PERFORM pgherald._tell_waiting(q, ids);
    END IF;
END $$;

-- delete_job returns false if the job is running.
CREATE OR REPLACE FUNCTION pgherald.delete_job(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job     pgherald._jobs;
    outcome pgherald._outcome;
BEGIN
    LOOP
        job := pgherald._job_to_change(delete_job.id);
        PERFORM pgherald._withdraw(job, false, NULL, false);
        SELECT status INTO outcome FROM pgherald._outcomes WHERE id = job.id FOR UPDATE;
        EXIT WHEN FOUND;
        IF (SELECT state = 'running' FROM pgherald._heads WHERE id = job.id) THEN
            RETURN false;
        END IF;
    END LOOP;
    PERFORM pgherald._forget(job.queue, outcome, ARRAY[job.id]);
    IF outcome <> 'completed' THEN
        PERFORM pgherald._cancel_waiting(job.id, pgherald._status(job.id) = 'abandoned');
    END IF;
    RETURN true;
END $$;

-- _revive makes a job pending again, whose outcome the caller has deleted.
CREATE OR REPLACE FUNCTION pgherald._revive(job pgherald._jobs, options pgherald._options, attempts int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    awaited bigint[] := pgherald._not_completed(options.after);
    revoked boolean;
    waits   boolean;
BEGIN
    IF job.key IS NULL THEN
        -- See attempts.sql. Heartbeats go by the id.
        UPDATE pgherald._heads h SET id = -id,
            due = greatest(due, (SELECT deadline FROM pgherald._heartbeats WHERE id = h.id AND attempt = h.attempt))
        WHERE id = job.id;
        revoked := EXISTS (SELECT FROM pgherald._heads WHERE id = -job.id);
    END IF;
    waits := awaited <> '{}' OR revoked IS TRUE;
    PERFORM pgherald._note_twin(job.queue, options.unique_key) WHERE options.unique_key IS NOT NULL;
    PERFORM pgherald._make_way(job);
    PERFORM pgherald._place(job.id, job.queue, job.key, job.priority, CASE WHEN waits THEN 'infinity' ELSE clock_timestamp() END,
                            attempts, job.max_attempts, job.tenant, options.unique_key);
    IF NOT waits THEN
        RETURN;
    ELSIF awaited && pgherald._dependents(job.id) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('job %s would wait for a job that waits for it', job.id),
            HINT = 'Retry it once its predecessors have completed.';
    END IF;
    UPDATE pgherald._jobs SET run_at = clock_timestamp() WHERE id = job.id AND run_at > clock_timestamp();
    PERFORM pgherald._add_waits(job.id, job.queue, awaited, true, options.if_failed);
    PERFORM pgherald._add_waits(job.id, job.queue, ARRAY[-job.id], false, NULL) WHERE revoked;
END $$;

-- retry gives a failed or cancelled job max_attempts more, and ends the delay of a
-- pending one. It returns false if the job is running or has completed, or a predecessor would cancel it.
CREATE OR REPLACE FUNCTION pgherald.retry(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job      pgherald._jobs := pgherald._job_to_change(retry.id);
    t        timestamptz := clock_timestamp();
    head     pgherald._heads;
    options  pgherald._options;
    attempts int;
BEGIN
    SELECT * INTO options FROM pgherald._options WHERE id = job.id;
    IF EXISTS (SELECT FROM pgherald._outcomes WHERE id = job.id)
        AND EXISTS (SELECT FROM pgherald._lost_predecessor(options.after, options.if_failed)) THEN
        RETURN false;
    END IF;
    DELETE FROM pgherald._outcomes WHERE id = job.id AND status <> 'completed' RETURNING attempt INTO attempts;
    IF FOUND THEN
        PERFORM pgherald._revive(job, options, attempts);
        RETURN true;
    END IF;
    IF EXISTS (SELECT FROM pgherald._waits WHERE id = job.id) AND pgherald._lock_pending(job) THEN
        -- For when its waits are over, which may be now.
        UPDATE pgherald._jobs SET run_at = t WHERE id = job.id AND run_at > t;
    END IF;
    LOOP
        UPDATE pgherald._backlog SET run_at = CASE WHEN isfinite(run_at) THEN least(run_at, t) ELSE run_at END
        WHERE queue = job.queue AND key = job.key AND id = job.id;
        IF FOUND THEN
            PERFORM pgherald._hint(job.queue, job.key);
            RETURN true;
        END IF;
        UPDATE pgherald._heads SET state = 'ready', due = t WHERE id = job.id AND state::text = 'delayed' AND isfinite(due);
        IF FOUND THEN
            PERFORM pgherald._hint_tenant(job.queue, job.tenant, job.priority, t), pgherald._ring('pgherald_jobs_' || job.queue);
            RETURN true;
        END IF;
        SELECT * INTO head FROM pgherald._heads WHERE id = job.id;
        IF head.state IN ('ready', 'running') OR head.due = 'infinity' OR NOT pgherald._unfinished(job) THEN
            RETURN coalesce(head.state IN ('ready', 'delayed'), false);
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgherald.pause(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_queue(queue);
    INSERT INTO pgherald._paused VALUES (queue) ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION pgherald.resume(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_queue(queue);
    DELETE FROM pgherald._paused p WHERE p.queue = resume.queue;
    PERFORM pg_notify('pgherald_jobs_' || queue, '');
END $$;

-- configure changes a setting of one queue or, without one, of all. NULL restores the default.
CREATE OR REPLACE FUNCTION pgherald.configure(setting text, value interval, queue text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    known CONSTANT text[] := '{dedupe_window,retry_base,retry_max,keep_completed,keep_cancelled,keep_failed,keep_inbox,
                               keep_published,keep_signals}';
BEGIN
    IF (setting = ANY (known)) IS NOT TRUE THEN
        PERFORM pgherald._reject('setting', 'one of ' || array_to_string(known, ', '), quote_literal(left(setting, 80)));
    ELSIF value NOT BETWEEN interval '0' AND interval '1000 years' THEN
        PERFORM pgherald._reject('value', 'between 0 and 1000 years', value::text);
    ELSIF queue IS NOT NULL AND pgherald._check_queue(queue) AND setting IN ('keep_inbox', 'keep_published', 'keep_signals') THEN
        PERFORM pgherald._reject('queue', 'NULL for ' || setting, quote_literal(queue));
    END IF;
    IF value IS NULL THEN
        DELETE FROM pgherald._settings s WHERE s.name = setting AND s.queue = coalesce(configure.queue, '');
    ELSE
        INSERT INTO pgherald._settings VALUES (setting, coalesce(queue, ''), value)
        ON CONFLICT ON CONSTRAINT _settings_pkey DO UPDATE SET value = excluded.value;
    END IF;
END $$;

CALL pgherald._publish('cancel', 'delete_job', 'retry', 'pause', 'resume', 'configure');
