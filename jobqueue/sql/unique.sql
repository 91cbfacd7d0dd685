-- A job with a unique key and no key gets a hidden one, so that it runs after a running twin as any
-- job does after its key's previous one. That also keeps both if the twin comes back for a retry.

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

-- _take_unique_key returns the previous job of the unique key, if it has one, and whether that is a
-- duplicate. A duplicate stays locked, or it could run without seeing what the transaction wrote.
-- Otherwise the key now belongs to new_id.
CREATE OR REPLACE FUNCTION pgherald._take_unique_key(q text, wanted text, new_id bigint, start timestamptz,
    OUT previous bigint, OUT duplicate boolean) LANGUAGE plpgsql AS $$
BEGIN
    duplicate := false;
    LOOP
        INSERT INTO pgherald._uniques VALUES (new_id, q, wanted) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN;
        END IF;
        SELECT id INTO previous FROM pgherald._uniques WHERE queue = q AND unique_key = wanted FOR UPDATE;
        EXIT WHEN FOUND;
    END LOOP;
    duplicate := coalesce((SELECT pgherald._lock_pending(j, start) FROM pgherald._jobs j WHERE id = previous), false);
    IF NOT duplicate THEN
        UPDATE pgherald._uniques SET id = new_id WHERE queue = q AND unique_key = wanted;
    END IF;
END $$;
