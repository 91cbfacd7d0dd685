-- A job that waits for others is delayed until 'infinity', so it keeps its place in its key, and has
-- a row in _waits for each predecessor. Those rows are guarded by the lock on its head or backlog row.
--
-- Neither an enqueue nor the end of a predecessor waits for the other, so each may miss the other.
-- Both therefore only add rechecks, which _settle_waits consumes under the waiting job's queue's lock.
-- It drops an enqueue's recheck once it is sure that whoever ends the predecessor will see the wait.

CREATE OR REPLACE FUNCTION pgherald._check_after(after bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    latest  CONSTANT bigint := coalesce(pg_sequence_last_value('pgherald._job_ids'), 0);
    unknown bigint;
BEGIN
    IF cardinality(after) > 100000 THEN
        PERFORM pgherald._reject('after', 'at most 100000 ids', cardinality(after)::text);
    END IF;
    SELECT id INTO unknown FROM unnest(after) id WHERE (id BETWEEN 1 AND latest) IS NOT TRUE LIMIT 1;
    IF FOUND THEN
        PERFORM pgherald._reject('each of after', 'the id of a job', unknown::text);
    END IF;
END $$;

-- _add_waits is for a job that its transaction has just placed, or is about to.
CREATE OR REPLACE FUNCTION pgherald._add_waits(job bigint, q text, predecessors bigint[], succeed boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- There a read would make the transaction conflict with others.
    blind CONSTANT boolean := current_setting('transaction_isolation') = 'serializable';
BEGIN
    IF NOT pgherald._used('pgherald._waits_used') THEN
        PERFORM nextval('pgherald._waits_used');
    END IF;
    WITH added AS (
        INSERT INTO pgherald._waits SELECT DISTINCT p, job, succeed, q FROM unnest(predecessors) p ON CONFLICT DO NOTHING RETURNING predecessor
    )
    INSERT INTO pgherald._rechecks SELECT clock_timestamp(), predecessor, job, q FROM added
    -- Nobody else can end a job that this transaction has enqueued.
    WHERE CASE WHEN blind THEN true ELSE (
        SELECT xmin = pg_current_xact_id()::xid AND created_at = now() AND (SELECT true FROM pgherald._outcomes WHERE id = predecessor) IS NULL
        FROM pgherald._jobs WHERE id = predecessor) IS NOT TRUE END;
    IF FOUND THEN
        PERFORM pgherald._ring('pgherald_jobs_' || q);
    END IF;
END $$;

-- _lost_predecessor returns one of these jobs that was cancelled or deleted, if any was.
CREATE OR REPLACE FUNCTION pgherald._lost_predecessor(ids bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT p FROM unnest(ids) p
            WHERE coalesce((SELECT status = 'cancelled' FROM pgherald._outcomes WHERE id = p), (SELECT true FROM pgherald._removed WHERE id = p)) LIMIT 1);
END $$;

-- _tell_waiting follows the statement that ended or removed these jobs of the queue q.
CREATE OR REPLACE FUNCTION pgherald._tell_waiting(q text, ended bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    waiting text;
BEGIN
    IF NOT pgherald._used('pgherald._waits_used') THEN
        RETURN;
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        -- The snapshot may not show who waits.
        INSERT INTO pgherald._rechecks SELECT clock_timestamp(), unnest(ended), NULL, q;
        PERFORM pgherald._ring('pgherald_jobs_' || q), pgherald._ring('pgherald_scheduler');
    ELSIF EXISTS (SELECT FROM pgherald._waits WHERE predecessor = ANY (ended)) THEN
        FOR waiting IN
            WITH added AS (
                -- These go first: unlike an enqueue's, they are likely to free a job.
                INSERT INTO pgherald._rechecks SELECT '-infinity', predecessor, id, queue FROM pgherald._waits WHERE predecessor = ANY (ended)
                RETURNING queue
            )
            SELECT DISTINCT queue FROM added
        LOOP
            PERFORM pgherald._ring('pgherald_jobs_' || waiting);
        END LOOP;
    END IF;
END $$;

-- _fate returns a job's outcome, or 'unfinished', or NULL while a transaction may be changing that
-- and may already have looked for waits. A row that nobody has ever locked needs no lock to tell.
-- FOR KEY SHARE would wait, despite SKIP LOCKED, for a transaction that has updated a row and then deleted it.
CREATE OR REPLACE FUNCTION pgherald._fate(wanted bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    job   record;
    place record;
BEGIN
    SELECT queue, key INTO job FROM pgherald._jobs WHERE id = wanted;
    IF NOT FOUND THEN
        RETURN CASE WHEN EXISTS (SELECT FROM pgherald._removed WHERE id = wanted) THEN 'cancelled' ELSE 'completed' END;
    END IF;
    SELECT xmax = '0' AS untouched, status INTO place FROM pgherald._outcomes WHERE id = wanted;
    IF FOUND THEN
        IF place.untouched OR place.status <> 'failed' THEN
            RETURN place.status;
        END IF;
        RETURN (SELECT status FROM pgherald._outcomes WHERE id = wanted FOR SHARE SKIP LOCKED);
    END IF;

    IF (SELECT xmax = '0' AND state <> 'revoked' FROM pgherald._heads WHERE id = wanted)
        OR (SELECT xmax = '0' FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = wanted)
    THEN
        RETURN 'unfinished';
    END IF;
    PERFORM FROM pgherald._heads WHERE id = wanted AND state::text <> 'revoked' FOR SHARE SKIP LOCKED;
    IF NOT FOUND AND pg_try_advisory_xact_lock_shared(1885825126, hashtext(job.queue)) THEN
        PERFORM FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = wanted FOR SHARE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM pgherald._ring('pgherald_jobs_' || job.queue); -- a claim may skip the row meanwhile
    RETURN 'unfinished';
END $$;

-- _free gives their own start back to those of these jobs that wait no more, and returns how many heads became
-- ready. The caller has locked their rows; heads has the row of each, or NULL for one in the backlog.
CREATE OR REPLACE FUNCTION pgherald._free(q text, ids bigint[], heads tid[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    t       timestamptz := clock_timestamp();
    readied int;
    soonest timestamptz;
BEGIN
    WITH free AS MATERIALIZED (
        SELECT m.*, j.* FROM (SELECT DISTINCT * FROM unnest(ids, heads)) m(id, head),
            LATERAL (SELECT key, run_at FROM pgherald._jobs WHERE id = m.id OFFSET 0) j
        WHERE (SELECT true FROM pgherald._waits WHERE id = m.id LIMIT 1) IS NULL
    ), behind AS (
        UPDATE pgherald._backlog b SET run_at = (SELECT run_at FROM pgherald._jobs WHERE id = b.id) WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM pgherald._backlog WHERE queue = q AND key = f.key AND id = f.id) FROM free f WHERE head IS NULL))
    ), ready AS (
        UPDATE pgherald._heads SET state = 'ready', due = t WHERE ctid = ANY (ARRAY(SELECT head FROM free WHERE run_at <= t)) AND NOT isfinite(due)
    ), delayed AS (
        UPDATE pgherald._heads h SET due = (SELECT run_at FROM pgherald._jobs WHERE id = h.id)
        WHERE ctid = ANY (ARRAY(SELECT head FROM free WHERE run_at > t)) AND NOT isfinite(due)
    )
    SELECT count(head) FILTER (WHERE run_at <= t), min(run_at) FILTER (WHERE run_at > t) INTO readied, soonest FROM free;
    PERFORM pgherald._announce(q, soonest, t);
    RETURN readied;
END $$;

-- _settle_waits consumes a batch of rechecks, none later than the horizon, and ends the waits for the jobs
-- that its own transaction has completed. It returns how many jobs became ready,
-- whether there may be more, and whether it put back some that only time can settle. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._settle_waits(q text, horizon timestamptz, completed bigint[],
    OUT readied int, OUT more boolean, OUT undecided boolean)
LANGUAGE plpgsql AS $$
DECLARE
    batch  CONSTANT int := 4000;
    tids   tid[] := ARRAY(SELECT ctid FROM pgherald._rechecks WHERE queue = q AND at <= horizon ORDER BY at LIMIT batch);
    others text[];
    met    bigint[];
    heads  tid[];
    doomed bigint[];
    causes bigint[];
BEGIN
    readied := 0;
    more := cardinality(tids) = batch;
    undecided := false;
    IF tids = '{}' AND completed IS NULL THEN
        RETURN;
    END IF;
    WITH recheck AS (
        DELETE FROM pgherald._rechecks WHERE ctid = ANY (tids) RETURNING predecessor, id, at
    ), judged AS MATERIALIZED (
        -- The first two are the commonest answers of _fate, without its cost.
        SELECT predecessor, id, coalesce(
            CASE WHEN isfinite(at) THEN (SELECT 'unfinished' FROM pgherald._heads WHERE id = predecessor AND xmax = '0' AND state::text <> 'revoked') END,
            (SELECT nullif(status, 'failed')::text FROM pgherald._outcomes WHERE id = predecessor),
            pgherald._fate(predecessor)) AS fate
        FROM recheck
        UNION ALL
        SELECT unnest(completed), NULL, 'completed'
    ), ended AS MATERIALIZED (
        SELECT w.*, fate = 'cancelled' AND must_succeed AS lost, queue = q AND fate IS NOT NULL AS decided,
               CASE WHEN queue = q AND fate IS NOT NULL THEN (SELECT ctid FROM pgherald._heads h WHERE h.id = w.id FOR UPDATE SKIP LOCKED) END AS head
        FROM judged r, LATERAL (
            SELECT ctid AS tid, * FROM pgherald._waits
            WHERE predecessor = r.predecessor AND id BETWEEN coalesce(r.id, 0) AND coalesce(r.id, 9223372036854775807)
            ORDER BY predecessor, id OFFSET 0) w
        WHERE fate IS DISTINCT FROM 'unfinished' AND (fate IS DISTINCT FROM 'failed' OR NOT must_succeed)
    ), locked AS MATERIALIZED (
        SELECT *, CASE WHEN head IS NOT NULL THEN true WHEN decided THEN (
            SELECT true FROM pgherald._backlog b WHERE b.id = e.id AND b.queue = q AND b.key = (SELECT key FROM pgherald._jobs WHERE id = e.id)
            FOR UPDATE SKIP LOCKED) END AS ours
        FROM ended e
    ), again AS (
        INSERT INTO pgherald._rechecks SELECT clock_timestamp(), predecessor, id, queue FROM locked WHERE ours IS NULL
    ), dropped AS (
        DELETE FROM pgherald._waits WHERE ctid = ANY (ARRAY(SELECT tid FROM locked WHERE ours))
    )
    SELECT array_agg(id) FILTER (WHERE ours AND NOT lost), array_agg(head) FILTER (WHERE ours AND NOT lost),
           array_agg(id) FILTER (WHERE ours AND lost), array_agg(predecessor) FILTER (WHERE ours AND lost),
           array_agg(DISTINCT queue) FILTER (WHERE queue <> q), count(*) FILTER (WHERE ours IS NULL AND queue = q) > 0
    INTO met, heads, doomed, causes, others, undecided FROM locked;

    FOR i IN 1..coalesce(cardinality(doomed), 0) LOOP
        PERFORM pgherald._withdraw(j, false, causes[i]) FROM pgherald._jobs j WHERE id = doomed[i];
    END LOOP;
    IF met IS NOT NULL THEN
        readied := pgherald._free(q, met, heads);
    END IF;
    PERFORM pgherald._ring('pgherald_jobs_' || other) FROM unnest(others) other;
END $$;

-- _settle_for does a claim's share of the rechecks, and returns how many heads became ready. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._settle_for(q text, n int, completed bigint[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    readied int := 0;
    settled record;
BEGIN
    IF NOT EXISTS (SELECT FROM pgherald._waits WHERE predecessor = ANY (completed)) THEN
        completed := NULL;
    END IF;
    LOOP
        settled := pgherald._settle_waits(q, started, completed);
        completed := NULL;
        readied := readied + settled.readied;
        IF settled.undecided THEN
            PERFORM pgherald._ring('pgherald_scheduler');
        END IF;
        IF NOT settled.more THEN
            RETURN readied;
        END IF;
        EXIT WHEN pgherald._count_ready(q, n) = n;
    END LOOP;
    PERFORM pgherald._ring('pgherald_jobs_' || q);
    RETURN readied;
END $$;
