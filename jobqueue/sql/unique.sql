-- Twins are unfinished jobs of one queue and unique key. A duplicate becomes a twin if it cannot merge: the job before it
-- is running or under way, waits for other jobs than the duplicate does, or is kept from starting by a stream of duplicates.
--
-- Enqueue never changes a job's waits, so those point to lower ids and form no cycle. It is the claim that keeps twins apart:
-- it turns a job back, to wait for a twin that is running or, if the job has never started, for an older one that needs nothing else.
--
-- Whoever locks a unique job on an application's behalf takes its row in _uniques first.

-- A head is running (0), needs only its time or a twin's end (1), or waits for its predecessors (2). The index _heads_twins repeats this.
CREATE OR REPLACE FUNCTION pgherald._standing(state pgherald._state, due timestamptz, turned_back boolean)
RETURNS int LANGUAGE sql IMMUTABLE
RETURN CASE WHEN state >= 'running' THEN 0 WHEN isfinite(due) OR turned_back THEN 1 ELSE 2 END;

-- _take_unique_key locks the unique key, and returns false if it is new.
CREATE OR REPLACE FUNCTION pgherald._take_unique_key(q text, wanted text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        INSERT INTO pgherald._uniques VALUES (q, wanted, pg_current_xact_id()) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN false;
        END IF;
        PERFORM FROM pgherald._uniques WHERE queue = q AND unique_key = wanted FOR UPDATE;
        IF FOUND THEN
            RETURN true;
        END IF;
    END LOOP;
END $$;

-- _note_twin makes an enqueuer whose snapshot lacks the new job fail with 40001, rather than add a duplicate.
CREATE OR REPLACE FUNCTION pgherald._note_twin(q text, wanted text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgherald._uniques SET writer = pg_current_xact_id()
    WHERE queue = q AND unique_key = wanted AND writer IS DISTINCT FROM pg_current_xact_id();
END $$;

-- _pass_over records that a unique job could not be started because it is locked. It returns true.
CREATE OR REPLACE FUNCTION pgherald._pass_over(job bigint, job_attempt int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgherald._passed_over SELECT job, clock_timestamp(), job_attempt
    WHERE NOT EXISTS (SELECT FROM pgherald._passed_over WHERE id = job AND attempt = job_attempt) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION pgherald._lock_or_pass_over(head tid, job bigint, job_attempt int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM pgherald._heads WHERE ctid = head FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT pgherald._pass_over(job, job_attempt);
END $$;

-- _starved returns whether duplicates have kept a claim from the job for long enough, and nothing else does.
CREATE OR REPLACE FUNCTION pgherald._starved(q text, wanted text, job bigint, job_attempt int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._passed_over
        WHERE id = job AND attempt = job_attempt AND at < clock_timestamp() - interval '250 ms')
        AND NOT EXISTS (SELECT FROM pgherald._heads WHERE unique_key = wanted AND queue = q
                        AND pgherald._standing(state, due, turned_back) <= 1 AND -id > -job);
END $$;

-- _same_waits returns whether the job still waits for just these predecessors, and in the same way.
CREATE OR REPLACE FUNCTION pgherald._same_waits(job bigint, awaited bigint[], on_failure text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM unnest(awaited) p
        WHERE (SELECT must_succeed AND if_failed IS NOT DISTINCT FROM on_failure FROM pgherald._waits
            WHERE predecessor = p AND id = job) IS NOT TRUE
    ) AND NOT EXISTS (
        SELECT FROM pgherald._waits w WHERE id = job AND must_succeed AND predecessor NOT IN (SELECT unnest(awaited))
          AND (SELECT status = 'completed' FROM pgherald._outcomes WHERE id = w.predecessor) IS NOT TRUE);
END $$;

-- _lock_pending locks a pending job against claims until the transaction ends, and returns false if it is not pending.
CREATE OR REPLACE FUNCTION pgherald._lock_pending(job pgherald._jobs) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    start timestamptz;
BEGIN
    LOOP
        SELECT due INTO start FROM pgherald._heads WHERE id = job.id AND state::text IN ('ready', 'delayed') FOR UPDATE;
        EXIT WHEN FOUND;
        IF NOT pgherald._pending(job) THEN
            RETURN false;
        END IF;
        PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
        SELECT run_at INTO start FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id FOR UPDATE;
        EXIT WHEN FOUND;
    END LOOP;
    -- A claim may skip the row meanwhile, even if it is due only by the time of the commit.
    PERFORM pgherald._announce(job.queue, start, clock_timestamp());
    RETURN true;
END $$;

-- _apply_amendment gives a pending job, which the transaction has locked, new arguments and a full count of attempts.
CREATE OR REPLACE FUNCTION pgherald._apply_amendment(change pgherald._amendments) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    t    timestamptz := clock_timestamp();
    job  pgherald._jobs;
    head pgherald._heads;
BEGIN
    UPDATE pgherald._jobs SET kind = change.kind, args = change.args, meta = change.meta, run_at = coalesce(change.run_at, run_at)
    WHERE id = change.id RETURNING * INTO job;
    UPDATE pgherald._heads SET attempts_left = job.max_attempts, back_offs = 0,
        due = CASE WHEN change.run_at IS NULL OR NOT isfinite(due) THEN due ELSE greatest(change.run_at, t) END,
        state = CASE WHEN change.run_at IS NULL OR NOT isfinite(due) THEN state WHEN change.run_at > t THEN 'delayed' ELSE 'ready' END
    WHERE id = job.id AND state::text IN ('ready', 'delayed') RETURNING * INTO head;
    IF NOT FOUND THEN
        UPDATE pgherald._backlog SET attempts_left = job.max_attempts, run_at = CASE WHEN isfinite(run_at)
            THEN coalesce(change.run_at, run_at) ELSE run_at END
        WHERE queue = job.queue AND key = job.key AND id = job.id;
    ELSIF head.state = 'ready' THEN
        PERFORM pgherald._hint_tenant(job.queue, job.tenant, job.priority, head.due);
    END IF;
    PERFORM pgherald._announce(job.queue, change.run_at, t);
END $$;

-- _amend is _apply_amendment for a transaction that may do so thousands of times, as from a row trigger. Each update of a row
-- would step over all its earlier versions, so after the first few the changes are only noted, and the last is made at the commit.
CREATE OR REPLACE FUNCTION pgherald._amend(job bigint, start timestamptz, new_kind text, new_args jsonb, new_meta jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    at_once CONSTANT int := 32;
    own     CONSTANT xid8 := pg_current_xact_id();
    change  pgherald._amendments;
BEGIN
    SELECT * INTO change FROM pgherald._amendments WHERE writer = own AND id = job ORDER BY number DESC LIMIT 1;
    change := (own, job, coalesce(change.number, 0) + 1, coalesce(start, change.run_at), new_kind, new_args, new_meta);
    -- A job's first change in a transaction needs no note.
    IF change.number > 1 OR (SELECT age(xmin) <= 0 FROM pgherald._jobs WHERE id = job) THEN
        INSERT INTO pgherald._amendments VALUES (change.*);
    END IF;
    IF change.number <= at_once THEN
        PERFORM pgherald._apply_amendment(change);
    END IF;
END $$;

-- _flush_amendments makes the last change that the transaction has noted for the job.
CREATE OR REPLACE FUNCTION pgherald._flush_amendments(job bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own    CONSTANT xid8 := pg_current_xact_id();
    change pgherald._amendments;
BEGIN
    SELECT * INTO change FROM pgherald._amendments WHERE writer = own AND id = job ORDER BY number DESC LIMIT 1;
    IF FOUND THEN
        DELETE FROM pgherald._amendments WHERE writer = own AND id = job;
        PERFORM pgherald._apply_amendment(change);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald._amendments_at_commit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._flush_amendments(NEW.id);
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS at_commit ON pgherald._amendments;
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON pgherald._amendments DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.number = 1) EXECUTE FUNCTION pgherald._amendments_at_commit();
ALTER TABLE pgherald._amendments ENABLE ALWAYS TRIGGER at_commit;

-- _merge gives the work of a job that is being enqueued to one of its pending twins, and returns that one's id, or NULL
-- if none can take it. The twin stays locked, or it could run without seeing what the transaction wrote.
CREATE OR REPLACE FUNCTION pgherald._merge(job pgherald._jobs, wanted text, on_duplicate text, after bigint[], on_failure text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    awaited   bigint[] := CASE WHEN after IS NULL THEN '{}' ELSE pgherald._not_completed(after) END;
    candidate record;
    twin      pgherald._jobs;
BEGIN
    -- The newest that needs nothing else, and the newest few that wait.
    FOR candidate IN
        (SELECT id, attempt, isfinite(due) AS free FROM pgherald._heads
         WHERE unique_key = wanted AND queue = job.queue AND pgherald._standing(state, due, turned_back) = 1 ORDER BY -id LIMIT 1)
        UNION ALL
        (SELECT id, attempt, false FROM pgherald._heads
         WHERE unique_key = wanted AND queue = job.queue AND pgherald._standing(state, due, turned_back) = 2 ORDER BY -id LIMIT 8)
        UNION ALL
        (SELECT id, attempt, true FROM pgherald._backlog
         WHERE unique_key = wanted AND queue = job.queue AND isfinite(run_at) = true ORDER BY -id LIMIT 1)
        UNION ALL
        (SELECT id, attempt, false FROM pgherald._backlog
         WHERE unique_key = wanted AND queue = job.queue AND isfinite(run_at) = false ORDER BY -id LIMIT 8)
        ORDER BY id DESC
    LOOP
        CONTINUE WHEN CASE WHEN candidate.free THEN awaited <> '{}' ELSE NOT pgherald._same_waits(candidate.id, awaited, on_failure) END;
        SELECT * INTO twin FROM pgherald._jobs WHERE id = candidate.id;
        IF pgherald._starved(job.queue, wanted, twin.id, candidate.attempt) OR NOT pgherald._lock_pending(twin) THEN
            RETURN NULL;
        ELSIF pgherald._under_way(twin.id) THEN
            RETURN NULL;
        ELSIF on_duplicate <> 'keep' THEN
            PERFORM pgherald._amend(twin.id, CASE on_duplicate WHEN 'debounce' THEN job.run_at END, job.kind, job.args, job.meta);
        END IF;
        RETURN twin.id;
    END LOOP;
    RETURN NULL;
END $$;

-- _turn_back takes back the start of a head, which is to wait for the twin. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._turn_back(head pgherald._heads, twin bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgherald._heads SET state = 'delayed', due = 'infinity', turned_back = true, attempt = attempt - 1,
        attempts_left = attempts_left + 1,
        started_at = CASE WHEN attempt > 1 THEN started_at END, worker = CASE WHEN attempt > 1 THEN worker END
    WHERE id = head.id;
    UPDATE pgherald._jobs SET run_at = head.started_at WHERE id = head.id AND run_at > head.started_at; -- a retry has ended its delay
    PERFORM pgherald._add_waits(head.id, head.queue, ARRAY[twin], false, NULL);
    IF head.tenant IS NOT NULL THEN
        PERFORM pgherald._make_room(head.queue, ARRAY[head.tenant]);
    END IF;
END $$;

-- _part_twins turns back those of the batch that must not run yet, and returns the rest. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._part_twins(q text, batch pgherald._batch) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
DECLARE
    contested bigint[] := ARRAY(
        SELECT id FROM pgherald._heads h WHERE id = ANY (batch.unique_ids) AND (
            SELECT true FROM pgherald._heads
            WHERE unique_key = h.unique_key AND queue = h.queue AND pgherald._standing(state, due, turned_back) <= 1 AND id <> h.id LIMIT 1)
        ORDER BY id);
    head      pgherald._heads;
    job       bigint;
    twin      bigint;
    turned    bigint[];
BEGIN
    -- The claim's own transaction may have enqueued duplicates.
    PERFORM pgherald._flush_amendments(id) FROM (SELECT DISTINCT id FROM pgherald._amendments WHERE writer = pg_current_xact_id()) noted;
    batch.unique_ids := NULL;
    FOREACH job IN ARRAY contested LOOP
        SELECT * INTO head FROM pgherald._heads WHERE id = job;
        twin := coalesce(
            -- The nearest, so that many twins form a chain, and the end of one wakes only the next.
            (SELECT id FROM pgherald._heads WHERE head.attempt = 1 AND unique_key = head.unique_key AND queue = q
               AND pgherald._standing(state, due, turned_back) = 1 AND -id > -job ORDER BY -id LIMIT 1),
            (SELECT id FROM pgherald._heads WHERE unique_key = head.unique_key AND queue = q
               AND pgherald._standing(state, due, turned_back) = 0 AND (id < job OR id NOT IN (SELECT unnest(contested)))
               ORDER BY -id DESC LIMIT 1));
        IF twin IS NOT NULL THEN
            PERFORM pgherald._turn_back(head, twin);
            turned := turned || job;
        END IF;
    END LOOP;
    RETURN CASE WHEN turned IS NULL THEN batch ELSE pgherald._without(batch, turned) END;
END $$;

-- _forget_unique_keys is for the keys of jobs that have been removed.
CREATE OR REPLACE FUNCTION pgherald._forget_unique_keys(q text, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Locked first: only a later snapshot is sure to show the keys' jobs.
    tids tid[] := ARRAY(SELECT ctid FROM pgherald._uniques WHERE queue = q AND unique_key = ANY (keys) FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM pgherald._uniques u WHERE ctid = ANY (tids) AND coalesce(
        (SELECT true FROM pgherald._heads WHERE unique_key = u.unique_key AND queue = q LIMIT 1),
        (SELECT true FROM pgherald._backlog WHERE unique_key = u.unique_key AND queue = q LIMIT 1)) IS NULL;
END $$;

CALL pgherald._publish('_amendments_at_commit');
