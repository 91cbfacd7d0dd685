-- Twins are jobs of one queue and unique key. There are two when one is enqueued while the other runs, or
-- when a finished one is retried. One then waits for the other, however that ends, so they never overlap.

-- _lock_pending locks a pending job against claims until the transaction ends, and returns false if it
-- is not pending. With a start, it also moves the job to that time, unless the job waits for others.
CREATE OR REPLACE FUNCTION pgherald._lock_pending(job pgherald._jobs, start timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    place record;
    t     timestamptz;
BEGIN
    LOOP
        SELECT ctid AS tid, due INTO place FROM pgherald._heads WHERE id = job.id AND state::text IN ('ready', 'delayed') FOR UPDATE;
        IF FOUND THEN
            t := clock_timestamp();
            IF start IS NOT NULL AND isfinite(place.due) THEN
                UPDATE pgherald._heads SET due = greatest(start, t), state = CASE WHEN start > t THEN 'delayed'::pgherald._state ELSE 'ready' END
                WHERE ctid = place.tid RETURNING due INTO place.due;
            END IF;
            EXIT;
        END IF;
        IF NOT pgherald._pending(job) THEN
            RETURN false;
        END IF;
        PERFORM pg_advisory_xact_lock_shared(1885825126, hashtext(job.queue));
        SELECT ctid AS tid, run_at AS due INTO place FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id FOR UPDATE;
        IF FOUND THEN
            t := clock_timestamp();
            IF start IS NOT NULL AND isfinite(place.due) THEN
                UPDATE pgherald._backlog SET run_at = start WHERE ctid = place.tid;
                place.due := start;
            END IF;
            EXIT;
        END IF;
    END LOOP;
    -- A claim may skip the row meanwhile, even if it is due only by the time of the commit.
    PERFORM pgherald._announce(job.queue, place.due, t);
    RETURN true;
END $$;

-- _take_unique_key locks the unique key, and returns its unfinished jobs, the newest first.
-- A key that is new belongs to new_id, and gives NULL.
CREATE OR REPLACE FUNCTION pgherald._take_unique_key(q text, wanted text, new_id bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    known bigint[];
BEGIN
    LOOP
        INSERT INTO pgherald._uniques VALUES (q, wanted, ARRAY[new_id]) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN NULL;
        END IF;
        SELECT twins INTO known FROM pgherald._uniques WHERE queue = q AND unique_key = wanted FOR UPDATE;
        EXIT WHEN FOUND;
    END LOOP;
    -- A revoked head counts: its handler may still be running.
    RETURN ARRAY(SELECT twin FROM unnest(known) twin WHERE twin <> new_id AND coalesce(
        (SELECT true FROM pgherald._heads WHERE id = twin),
        (SELECT true FROM pgherald._backlog WHERE id = twin AND queue = q AND key = (SELECT key FROM pgherald._jobs WHERE id = twin)))
        ORDER BY twin DESC);
END $$;

-- _merge gives the work of a job that is being enqueued to one of its pending twins, and returns that one's id, or NULL
-- if none can take it. The twin stays locked, or it could run without seeing what the transaction wrote.
CREATE OR REPLACE FUNCTION pgherald._merge(twins bigint[], on_duplicate text, new_kind text, new_args jsonb, start timestamptz, predecessors bigint[])
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    twin  pgherald._jobs;
    added bigint[];
BEGIN
    FOR twin IN SELECT * FROM pgherald._jobs WHERE id = ANY (twins) ORDER BY id DESC LOOP
        IF predecessors IS NOT NULL THEN
            added := ARRAY(SELECT DISTINCT p FROM unnest(pgherald._not_completed(predecessors)) p WHERE p <> twin.id
                           AND (SELECT must_succeed FROM pgherald._waits WHERE predecessor = p AND id = twin.id) IS NOT TRUE ORDER BY p);
            -- It cannot wait for a job that waits for it.
            CONTINUE WHEN added <> '{}' AND added && pgherald._dependents(twin.id);
            -- The new job would have been cancelled, which is no reason to change the twin.
            IF pgherald._lost_predecessor(added) IS NOT NULL THEN
                added := '{}';
                on_duplicate := 'keep';
            END IF;
        END IF;
        CONTINUE WHEN NOT pgherald._lock_pending(twin, CASE on_duplicate WHEN 'debounce' THEN start END);
        IF added <> '{}' THEN
            UPDATE pgherald._options SET after = after || added WHERE id = twin.id RETURNING after INTO predecessors;
            PERFORM pgherald._check_after(predecessors) WHERE cardinality(predecessors) > 100000;
            PERFORM pgherald._hold(twin, added, true);
        END IF;
        IF on_duplicate <> 'keep' THEN
            UPDATE pgherald._jobs SET kind = new_kind, args = new_args, run_at = CASE on_duplicate WHEN 'debounce' THEN start ELSE run_at END
            WHERE id = twin.id;
        END IF;
        RETURN twin.id;
    END LOOP;
    RETURN NULL;
END $$;

-- _join_twins puts a job that its transaction has just placed among its twins: after those that are older or
-- running, and before the rest. Where a key or a wait orders two of them already, that order stands.
CREATE OR REPLACE FUNCTION pgherald._join_twins(newcomer bigint, wanted text, others bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    job   pgherald._jobs := (SELECT j FROM pgherald._jobs j WHERE id = newcomer);
    twin  pgherald._jobs;
    other bigint;
BEGIN
    UPDATE pgherald._uniques SET twins = others || newcomer WHERE queue = job.queue AND unique_key = wanted;
    FOREACH other IN ARRAY others LOOP
        SELECT * INTO twin FROM pgherald._jobs WHERE id = other; -- a revoked head may have lost its job
        CONTINUE WHEN twin.key = job.key;
        IF other > newcomer AND pgherald._lock_pending(twin, NULL) THEN
            PERFORM pgherald._hold(twin, ARRAY[newcomer], false) WHERE newcomer <> ALL (pgherald._dependents(other));
        ELSE
            PERFORM pgherald._hold(job, ARRAY[other], false) WHERE other <> ALL (pgherald._dependents(newcomer));
        END IF;
    END LOOP;
END $$;

-- _forget_unique_keys is for the keys of jobs that have been removed.
CREATE OR REPLACE FUNCTION pgherald._forget_unique_keys(q text, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Locked first: only a later snapshot is sure to show the jobs that the rows name.
    tids tid[] := ARRAY(SELECT ctid FROM pgherald._uniques WHERE queue = q AND unique_key = ANY (keys) FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM pgherald._uniques WHERE ctid = ANY (tids) AND (SELECT true FROM pgherald._jobs WHERE id = ANY (twins) LIMIT 1) IS NULL;
END $$;
