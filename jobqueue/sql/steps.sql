-- A step is a value that an attempt saves under a name, so that later attempts can skip the work that made it.
-- The outcome of awaiting the signal NAME is the step 'signal:NAME', and the end of the sleep NAME is the step 'sleep:NAME'.
--
-- A suspended job is a delayed head with a row in _awaits. Neither a signal nor a suspension locks anything that the other
-- needs, so each may miss the other. Both therefore add a check, and whoever consumes the later one sees them both.

-- _hold_attempt keeps the attempt from being taken over or cancelled until the transaction ends, and returns its queue.
-- Otherwise the next attempt could repeat a step that is about to commit.
CREATE OR REPLACE FUNCTION pgherald._hold_attempt(job bigint, job_attempt int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    head record;
BEGIN
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        SELECT queue, state INTO head FROM pgherald._heads WHERE id = job AND attempt = job_attempt FOR SHARE;
    ELSE
        -- As in _end_attempt. The error below takes the decoy back.
        INSERT INTO pgherald._heads AS h SELECT job, 'infinity', 'delayed', 0, 0, 0, '' WHERE job IS NOT NULL
        ON CONFLICT (id) DO UPDATE SET attempt = h.attempt WHERE h.attempt = job_attempt
        RETURNING queue, state INTO head;
    END IF;
    PERFORM pgherald._require_held(FOUND AND head.state = 'running', job, job_attempt);
    RETURN head.queue;
END $$;

-- _save_step returns the first value that was saved under the name.
CREATE OR REPLACE FUNCTION pgherald._save_step(job bigint, job_attempt int, step text, new_value jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgherald._steps VALUES (job, clock_timestamp(), job_attempt, step, new_value) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN new_value;
    END IF;
    RETURN (SELECT value FROM pgherald._steps WHERE id = job AND name = step);
END $$;

CREATE OR REPLACE FUNCTION pgherald.save_step(id bigint, attempt int, name text, value jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_text('name', name, 1024), pgherald._check_json('value', value);
    IF starts_with(name, 'signal:') OR starts_with(name, 'sleep:') THEN
        PERFORM pgherald._reject('name', 'one that starts with neither signal: nor sleep:', quote_literal(left(name, 80)));
    END IF;
    PERFORM pgherald._hold_attempt(id, attempt);
    RETURN pgherald._save_step(id, attempt, name, value);
END $$;

CREATE OR REPLACE FUNCTION pgherald.steps(id bigint) RETURNS TABLE (name text, value jsonb, attempt int, saved_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT s.name, s.value, s.attempt, s.saved_at FROM pgherald._steps s WHERE s.id = steps.id ORDER BY s.saved_at, s.name;
END $$;

-- _under_way returns whether a pending job has done part of its work already.
CREATE OR REPLACE FUNCTION pgherald._under_way(job bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._steps WHERE id = job) OR EXISTS (SELECT FROM pgherald._awaits WHERE id = job);
END $$;

-- _suspend ends the attempt without counting it.
CREATE OR REPLACE FUNCTION pgherald._suspend(job bigint, job_attempt int, until timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- In seconds, since a day's length depends on the session's time zone.
    PERFORM pgherald._end_attempt(job, job_attempt, 'release', NULL, make_interval(secs => extract(epoch FROM until - clock_timestamp())));
END $$;

-- sleep returns 'elapsed' once that long has passed since the job first called it with that name, and otherwise 'suspended'.
CREATE OR REPLACE FUNCTION pgherald.sleep(id bigint, attempt int, name text, duration interval) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    until timestamptz;
BEGIN
    PERFORM pgherald._check_text('name', name, 1024), pgherald._check_delay('duration', duration), pgherald._hold_attempt(id, attempt);
    until := pgherald._save_step(id, attempt, 'sleep:' || name, jsonb_build_object('until', clock_timestamp() + duration))->>'until';
    IF until <= clock_timestamp() THEN
        RETURN 'elapsed';
    END IF;
    PERFORM pgherald._suspend(id, attempt, until);
    RETURN 'suspended';
END $$;

-- _sleeps returns whether a job that started now would only go back to sleep.
CREATE OR REPLACE FUNCTION pgherald._sleeps(job bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._steps
        WHERE id = job AND CASE WHEN starts_with(name, 'sleep:') THEN (value->>'until')::timestamptz > now() END);
END $$;

CREATE OR REPLACE FUNCTION pgherald.signal(name text, payload jsonb DEFAULT NULL) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_text('name', name, 1024), pgherald._check_json('payload', payload);
    INSERT INTO pgherald._signals VALUES (clock_timestamp(), name, payload) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO pgherald._signal_checks VALUES (clock_timestamp(), DEFAULT, name);
    PERFORM pgherald._ring('pgherald_scheduler');
    -- A claim consumes checks too, and is sooner. A serializable read could cause conflicts.
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM pgherald._ring('pgherald_jobs_' || queue)
        FROM (SELECT DISTINCT queue
            FROM (SELECT a.queue FROM pgherald._awaits a WHERE a.name = signal.name LIMIT 100) some_waiting) waiting;
    END IF;
    RETURN true;
END $$;

-- A SQL NULL leaves the payload out, so that it stays apart from a JSON null.
CREATE OR REPLACE FUNCTION pgherald._signalled(payload jsonb) RETURNS jsonb LANGUAGE sql
RETURN CASE WHEN payload IS NULL THEN '{"state": "signalled"}' ELSE jsonb_build_object('state', 'signalled', 'payload', payload) END;

-- The timeout runs from the job's first call with that name. NULL is none.
CREATE OR REPLACE FUNCTION pgherald.await_signal(id bigint, attempt int, name text, timeout interval DEFAULT NULL)
RETURNS TABLE (state text, payload jsonb) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    job         ALIAS FOR $1;
    job_attempt ALIAS FOR $2;
    awaited     ALIAS FOR $3;
    q           text;
    outcome     jsonb;
    until       timestamptz;
BEGIN
    timeout := coalesce(timeout, '1000 years');
    PERFORM pgherald._check_text('name', awaited, 1024), pgherald._check_delay('timeout', timeout);
    q := pgherald._hold_attempt(job, job_attempt);
    outcome := (SELECT value FROM pgherald._steps WHERE id = job AND name = 'signal:' || awaited);
    IF outcome IS NULL THEN
        outcome := (SELECT pgherald._signalled(payload) FROM pgherald._signals WHERE name = awaited);
        IF outcome IS NULL THEN
            INSERT INTO pgherald._awaits VALUES (job, clock_timestamp() + timeout, job_attempt, q, awaited)
            ON CONFLICT (id, name) DO UPDATE SET attempt = excluded.attempt RETURNING deadline INTO until;
        END IF;
        IF until > clock_timestamp() THEN
            INSERT INTO pgherald._signal_checks VALUES (clock_timestamp(), DEFAULT, awaited);
            PERFORM pgherald._suspend(job, job_attempt, until), pgherald._ring('pgherald_scheduler');
            RETURN QUERY SELECT 'suspended', NULL::jsonb;
            RETURN;
        END IF;
        DELETE FROM pgherald._awaits WHERE id = job AND name = awaited;
        outcome := pgherald._save_step(job, job_attempt, 'signal:' || awaited, coalesce(outcome, '{"state": "timed_out"}'));
    END IF;
    RETURN QUERY SELECT outcome->>'state', outcome->'payload';
END $$;

-- _pass_signal saves the signal as a step of a job that awaits it, and wakes the job. It returns false if the job is locked.
CREATE OR REPLACE FUNCTION pgherald._pass_signal(await pgherald._awaits, payload jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    head pgherald._heads;
BEGIN
    SELECT * INTO head FROM pgherald._heads WHERE id = await.id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND AND EXISTS (SELECT FROM pgherald._heads WHERE id = await.id) THEN
        RETURN false;
    END IF;
    DELETE FROM pgherald._awaits
    WHERE ctid = (SELECT ctid FROM pgherald._awaits WHERE id = await.id AND name = await.name FOR UPDATE SKIP LOCKED)
    RETURNING * INTO await;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM pgherald._save_step(await.id, await.attempt, 'signal:' || await.name, pgherald._signalled(payload));
    IF head.state = 'delayed' AND head.attempt = await.attempt AND isfinite(head.due) THEN
        UPDATE pgherald._heads SET state = 'ready', due = clock_timestamp() WHERE id = head.id RETURNING * INTO head;
        PERFORM pgherald._hint_tenant(head.queue, head.tenant, head.priority, head.due), pgherald._ring('pgherald_jobs_' || head.queue);
    END IF;
    RETURN true;
END $$;

-- _pass_signals consumes a batch of the checks made since that time.
-- It returns whether there are more, and whether it put back some for jobs that are locked.
CREATE OR REPLACE FUNCTION pgherald._pass_signals(since timestamptz DEFAULT '-infinity', OUT more boolean, OUT undecided boolean)
LANGUAGE plpgsql AS $$
DECLARE
    batch    CONSTANT int := 1000;
    tids     tid[] := ARRAY(SELECT ctid FROM pgherald._signal_checks WHERE at >= since ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED);
    names    text[];
    room     int := batch;
    sent     record;
    await    pgherald._awaits;
    left_out boolean;
BEGIN
    more := cardinality(tids) = batch;
    undecided := false;
    IF tids = '{}' THEN
        RETURN;
    END IF;
    WITH checked AS (DELETE FROM pgherald._signal_checks WHERE ctid = ANY (tids) RETURNING name)
    SELECT array_agg(name) INTO names FROM checked;
    FOR sent IN SELECT name, payload FROM pgherald._signals WHERE name = ANY (names) LOOP
        left_out := false;
        FOR await IN SELECT * FROM pgherald._awaits WHERE name = sent.name LOOP
            IF room = 0 THEN
                more := true;
                left_out := true;
                EXIT;
            ELSIF pgherald._pass_signal(await, sent.payload) THEN
                room := room - 1;
            ELSE
                undecided := true;
                left_out := true;
            END IF;
        END LOOP;
        INSERT INTO pgherald._signal_checks SELECT clock_timestamp(), nextval('pgherald._signal_checks_number_seq'), sent.name
        WHERE left_out;
    END LOOP;
END $$;

-- _prune_signals deletes a batch of the signals that have outlived their retention, and returns whether there are more.
CREATE OR REPLACE FUNCTION pgherald._prune_signals(batch int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    cutoff  timestamptz := clock_timestamp() - pgherald._setting('keep_signals', '');
    deleted int;
BEGIN
    DELETE FROM pgherald._signals WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._signals s
        WHERE sent_at < cutoff AND (SELECT true FROM pgherald._awaits WHERE name = s.name LIMIT 1) IS NULL
        ORDER BY sent_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted = batch;
END $$;

CALL pgherald._publish('save_step', 'steps', 'sleep', 'signal', 'await_signal');
