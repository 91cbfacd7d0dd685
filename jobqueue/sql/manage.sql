-- _job_to_change also warns _promote that rows of the queue's backlog may be locked.
CREATE OR REPLACE FUNCTION pgherald._job_to_change(wanted bigint) RETURNS pgherald._jobs LANGUAGE plpgsql AS $$
DECLARE
    job pgherald._jobs;
BEGIN
    SELECT * INTO job FROM pgherald._jobs WHERE id = wanted;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'PH002' USING MESSAGE = format('job %s does not exist', coalesce(wanted::text, 'NULL'));
    END IF;
    PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
    PERFORM pg_current_xact_id(); -- before the clock is read: see marks.sql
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

-- _make_way keeps the later jobs of a key that are not running behind a job that comes back.
CREATE OR REPLACE FUNCTION pgherald._make_way(job pgherald._jobs) RETURNS void LANGUAGE plpgsql AS $$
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

-- _withdraw cancels one job, and returns false if it had finished, or is running and must not be.
-- cause is the predecessor whose loss is the reason.
CREATE OR REPLACE FUNCTION pgherald._withdraw(job pgherald._jobs, even_running boolean, cause bigint) RETURNS boolean LANGUAGE plpgsql AS $$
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
    IF head.state = 'running' AND (job.key IS NOT NULL
        OR EXISTS (SELECT FROM pgherald._options WHERE id = job.id AND unique_key IS NOT NULL)
        OR EXISTS (SELECT FROM pgherald._limits WHERE queue = job.queue AND max_running IS NOT NULL))
    THEN
        UPDATE pgherald._heads SET state = 'revoked' WHERE id = job.id;
    ELSE
        IF head.id IS NOT NULL THEN
            DELETE FROM pgherald._heads WHERE id = job.id;
        END IF;
        PERFORM pgherald._hint(job.queue, job.key);
    END IF;
    INSERT INTO pgherald._outcomes VALUES (job.id, clock_timestamp(), 'cancelled', attempts, job.queue, head.started_at, head.worker);
    IF cause IS NOT NULL THEN
        INSERT INTO pgherald._errors VALUES (job.id, clock_timestamp(), attempts, format('job %s, which it waited for, was cancelled or deleted', cause))
        ON CONFLICT (id, attempt) DO UPDATE SET at = excluded.at, error = excluded.error;
    END IF;
    DELETE FROM pgherald._waits WHERE id = job.id;
    PERFORM pgherald._tell_waiting(job.queue, ARRAY[job.id]);
    RETURN true;
END $$;

-- _cancel_waiting cancels what waits for a lost job, however indirectly. Rechecks would do so too, but only after the commit.
CREATE OR REPLACE FUNCTION pgherald._cancel_waiting(lost bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    causes bigint[] := ARRAY[lost];
    next   int := 1;
    job    pgherald._jobs;
BEGIN
    WHILE next <= cardinality(causes) LOOP
        FOR job IN
            SELECT j.* FROM pgherald._waits w, LATERAL (SELECT * FROM pgherald._jobs WHERE id = w.id OFFSET 0) j
            WHERE w.predecessor = causes[next] AND w.must_succeed ORDER BY w.id
        LOOP
            PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
            IF pgherald._withdraw(job, false, causes[next]) THEN
                causes := causes || job.id;
            END IF;
        END LOOP;
        next := next + 1;
    END LOOP;
END $$;

-- cancel returns false if the job had finished.
CREATE OR REPLACE FUNCTION pgherald.cancel(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pgherald._withdraw(pgherald._job_to_change(id), true, NULL) THEN
        RETURN false;
    END IF;
    PERFORM pgherald._cancel_waiting(id);
    RETURN true;
END $$;

-- _forget removes finished jobs of one queue and outcome, whose rows in _outcomes the caller has locked.
CREATE OR REPLACE FUNCTION pgherald._forget(q text, outcome pgherald._outcome, ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unique_keys text[];
BEGIN
    DELETE FROM pgherald._outcomes WHERE id = ANY (ids);
    DELETE FROM pgherald._errors WHERE id = ANY (ids);
    DELETE FROM pgherald._jobs WHERE id = ANY (ids);
    DELETE FROM pgherald._progress WHERE ctid = ANY (ARRAY(SELECT ctid FROM pgherald._progress WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED));
    WITH gone AS (DELETE FROM pgherald._options WHERE id = ANY (ids) RETURNING unique_key)
    SELECT array_agg(unique_key) INTO unique_keys FROM gone WHERE unique_key IS NOT NULL;
    PERFORM pgherald._forget_unique_keys(q, unique_keys) WHERE unique_keys IS NOT NULL;
    IF outcome <> 'completed' THEN
        INSERT INTO pgherald._removed SELECT unnest(ids), clock_timestamp() ON CONFLICT DO NOTHING;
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
        PERFORM pgherald._withdraw(job, false, NULL);
        SELECT status INTO outcome FROM pgherald._outcomes WHERE id = job.id FOR UPDATE;
        EXIT WHEN FOUND;
        IF (SELECT state = 'running' FROM pgherald._heads WHERE id = job.id) THEN
            RETURN false;
        END IF;
    END LOOP;
    PERFORM pgherald._forget(job.queue, outcome, ARRAY[job.id]);
    IF outcome <> 'completed' THEN
        PERFORM pgherald._cancel_waiting(job.id);
    END IF;
    RETURN true;
END $$;

-- retry gives a failed or cancelled job max_attempts more, and ends the delay of a
-- pending one. It returns false if the job is running or has completed, or a predecessor is lost.
CREATE OR REPLACE FUNCTION pgherald.retry(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job      pgherald._jobs := pgherald._job_to_change(retry.id);
    t        timestamptz := clock_timestamp();
    head     pgherald._heads;
    options  pgherald._options;
    attempts int;
    twins    bigint[];
    awaited  bigint[];
BEGIN
    SELECT * INTO options FROM pgherald._options WHERE id = job.id;
    IF pgherald._lost_predecessor(options.after) IS NOT NULL AND EXISTS (SELECT FROM pgherald._outcomes WHERE id = job.id) THEN
        RETURN false;
    END IF;
    DELETE FROM pgherald._outcomes WHERE id = job.id AND status <> 'completed' RETURNING attempt INTO attempts;
    IF FOUND THEN
        IF options.unique_key IS NOT NULL THEN
            twins := pgherald._take_unique_key(job.queue, options.unique_key, job.id);
        END IF;
        IF job.key IS NULL THEN
            DELETE FROM pgherald._heads WHERE id = job.id; -- revoked
        END IF;
        PERFORM pgherald._make_way(job);
        PERFORM pgherald._place(job.id, job.queue, job.key, job.priority, clock_timestamp(), attempts, job.max_attempts);
        awaited := pgherald._not_completed(options.after);
        IF awaited <> '{}' THEN
            IF awaited && pgherald._dependents(job.id) THEN
                RAISE object_not_in_prerequisite_state USING MESSAGE = format('job %s would wait for a job that waits for it', job.id),
                    HINT = 'Retry it once its predecessors have completed.';
            END IF;
            PERFORM pgherald._hold(job, awaited, true);
        END IF;
        PERFORM pgherald._join_twins(job.id, options.unique_key, twins) WHERE twins IS NOT NULL;
        RETURN true;
    END IF;
    IF EXISTS (SELECT FROM pgherald._waits WHERE id = job.id) AND pgherald._lock_pending(job, t) THEN
        -- It still waits for its predecessors.
        UPDATE pgherald._jobs SET run_at = t WHERE id = job.id AND run_at > t;
        RETURN true;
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
            PERFORM pgherald._ring('pgherald_jobs_' || job.queue);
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
    known CONSTANT text[] := '{dedupe_window,retry_base,retry_max,keep_completed,keep_cancelled,keep_failed,keep_inbox,keep_published}';
BEGIN
    IF (setting = ANY (known)) IS NOT TRUE THEN
        PERFORM pgherald._reject('setting', 'one of ' || array_to_string(known, ', '), quote_literal(left(setting, 80)));
    ELSIF value NOT BETWEEN interval '0' AND interval '1000 years' THEN
        PERFORM pgherald._reject('value', 'between 0 and 1000 years', value::text);
    ELSIF queue IS NOT NULL AND pgherald._check_queue(queue) AND setting IN ('keep_inbox', 'keep_published') THEN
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
