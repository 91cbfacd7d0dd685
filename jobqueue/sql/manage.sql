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
    RETURN job;
END $$;

-- _unfinished looks in both tables with one snapshot, so it also finds a job that is moving between them.
CREATE OR REPLACE FUNCTION pgherald._unfinished(job pgherald._jobs) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id)
        OR EXISTS (SELECT FROM pgherald._heads WHERE id = job.id AND state <> 'revoked');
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

-- cancel returns false if the job had finished.
CREATE OR REPLACE FUNCTION pgherald.cancel(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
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
CREATE OR REPLACE FUNCTION pgherald.retry(id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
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

CALL pgherald._publish('cancel', 'retry', 'pause', 'resume', 'configure');
