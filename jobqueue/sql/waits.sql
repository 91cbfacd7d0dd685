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

-- _hold makes a pending job, whose row the caller has locked, wait for these as well. It keeps what is left of its delay.
CREATE OR REPLACE FUNCTION pgherald._hold(job pgherald._jobs, predecessors bigint[], succeed boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    start timestamptz := coalesce((SELECT due FROM pgherald._heads WHERE id = job.id AND state::text <> 'revoked'),
                                  (SELECT run_at FROM pgherald._backlog WHERE queue = job.queue AND key = job.key AND id = job.id));
BEGIN
    IF isfinite(start) THEN
        UPDATE pgherald._jobs SET run_at = start WHERE id = job.id AND greatest(run_at, start) > clock_timestamp() AND run_at <> start;
        UPDATE pgherald._heads SET state = 'delayed', due = 'infinity' WHERE id = job.id AND state::text <> 'revoked';
        UPDATE pgherald._backlog SET run_at = 'infinity' WHERE queue = job.queue AND key = job.key AND id = job.id;
    END IF;
    -- New rows, since _settle_waits may have judged the old ones already.
    DELETE FROM pgherald._waits WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM pgherald._waits WHERE predecessor = p AND id = job.id AND NOT must_succeed) FROM unnest(predecessors) p));
    PERFORM pgherald._add_waits(job.id, job.queue, predecessors, succeed);
END $$;

-- _dependents returns the jobs that cannot start before this one ends, through any chain of waits and keys.
CREATE OR REPLACE FUNCTION pgherald._dependents(first bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE reached(id) AS (
            SELECT first
            UNION
            SELECT next.id FROM reached r, LATERAL (
                SELECT id FROM pgherald._waits WHERE predecessor = r.id
                UNION ALL
                -- A head goes before its key's whole backlog, whatever its id.
                SELECT (SELECT id FROM pgherald._backlog WHERE queue = j.queue AND key = j.key
                        AND id > coalesce((SELECT 0 FROM pgherald._heads WHERE id = j.id AND state::text <> 'revoked'), j.id) ORDER BY id LIMIT 1)
                FROM pgherald._jobs j WHERE j.id = r.id AND j.key IS NOT NULL OFFSET 0) next
            WHERE next.id IS NOT NULL)
        SELECT id FROM reached WHERE id <> first);
END $$;

CREATE OR REPLACE FUNCTION pgherald._not_completed(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT p FROM unnest(ids) p WHERE coalesce((SELECT status <> 'completed' FROM pgherald._outcomes WHERE id = p),
        (SELECT true FROM pgherald._jobs WHERE id = p), (SELECT true FROM pgherald._removed WHERE id = p),
        -- An older snapshot may not show the job.
        current_setting('transaction_isolation') <> 'read committed'));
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
-- ready. The caller has locked their rows; heads has the rows of those that are not in the backlog.
CREATE OR REPLACE FUNCTION pgherald._free(q text, ids bigint[], heads tid[], behind bigint[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    t       timestamptz := clock_timestamp();
    -- One scan settles the usual case, and stops short of the many waits that a job may have left.
    first   bigint := (SELECT id FROM pgherald._waits WHERE id = ANY (ids) ORDER BY id LIMIT 1);
    waiting bigint[] := ARRAY(SELECT m FROM unnest(ids) m WHERE m >= first AND (SELECT true FROM pgherald._waits WHERE id = m LIMIT 1));
    later   bigint[] := ARRAY(SELECT id FROM pgherald._jobs WHERE id = ANY (ids) AND run_at > t);
    readied int;
    soonest timestamptz;
BEGIN
    UPDATE pgherald._heads SET state = 'ready', due = t
    WHERE ctid = ANY (heads) AND NOT isfinite(due) AND id NOT IN (SELECT unnest(waiting || later));
    GET DIAGNOSTICS readied = ROW_COUNT;
    IF later <> '{}' OR behind IS NOT NULL THEN
        WITH delayed AS (
            UPDATE pgherald._heads h SET due = (SELECT run_at FROM pgherald._jobs WHERE id = h.id)
            WHERE ctid = ANY (heads) AND NOT isfinite(due) AND id NOT IN (SELECT unnest(waiting))
            RETURNING due
        ), backlog AS (
            UPDATE pgherald._backlog b SET run_at = (SELECT run_at FROM pgherald._jobs WHERE id = b.id) WHERE ctid = ANY (ARRAY(
                SELECT (SELECT ctid FROM pgherald._backlog WHERE queue = q AND key = j.key AND id = j.id)
                FROM pgherald._jobs j WHERE id = ANY (behind) AND id NOT IN (SELECT unnest(waiting))))
        )
        SELECT min(due) INTO soonest FROM delayed;
        PERFORM pgherald._announce(q, soonest, t);
    END IF;
    RETURN readied;
END $$;

-- _settle_waits consumes a batch of rechecks, none later than the horizon, and ends the waits for the jobs
-- that its own transaction has completed. It returns how many jobs became ready,
-- whether there may be more, and whether it put back some that only time can settle. Needs the queue's lock.
--
-- A scan for an array of ids costs a fraction of a probe for each, so the common cases are written that way.
CREATE OR REPLACE FUNCTION pgherald._settle_waits(q text, horizon timestamptz, completed bigint[],
    OUT readied int, OUT more boolean, OUT undecided boolean)
LANGUAGE plpgsql AS $$
DECLARE
    batch  CONSTANT int := 4000;
    tids   tid[] := ARRAY(SELECT ctid FROM pgherald._rechecks WHERE queue = q AND at <= horizon ORDER BY at LIMIT batch);
    others text[];
    met    bigint[];
    heads  tid[];
    behind bigint[];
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
        -- The filter and the first choice are the commonest answers of _fate, without its cost.
        SELECT predecessor, id, coalesce(
            (SELECT nullif(status, 'failed')::text FROM pgherald._outcomes WHERE id = predecessor), pgherald._fate(predecessor)) AS fate
        FROM recheck WHERE predecessor NOT IN (
            SELECT id FROM pgherald._heads
            WHERE id = ANY (ARRAY(SELECT predecessor FROM recheck WHERE isfinite(at))) AND xmax = '0' AND state::text <> 'revoked')
    ), ended AS MATERIALIZED (
        SELECT ctid AS tid, predecessor, id, queue, false AS lost, queue = q AS decided FROM pgherald._waits WHERE predecessor = ANY (completed)
        UNION ALL
        SELECT w.tid, w.predecessor, w.id, queue, fate = 'cancelled' AND must_succeed,
               -- A twin that was cancelled as it ran has a head until its handler stops.
               queue = q AND fate IS NOT NULL AND (must_succeed OR (SELECT true FROM pgherald._heads WHERE id = w.predecessor) IS NULL)
        FROM judged r, LATERAL (
            SELECT ctid AS tid, * FROM pgherald._waits
            WHERE predecessor = r.predecessor AND id BETWEEN coalesce(r.id, 0) AND coalesce(r.id, 9223372036854775807)
            ORDER BY predecessor, id OFFSET 0) w
        WHERE fate IS DISTINCT FROM 'unfinished' AND (fate IS DISTINCT FROM 'failed' OR NOT must_succeed)
    ), head AS MATERIALIZED (
        SELECT ctid AS tid, id FROM pgherald._heads
        WHERE id = ANY (ARRAY(SELECT id FROM ended WHERE decided)) AND state::text <> 'revoked' FOR UPDATE SKIP LOCKED
    ), locked AS MATERIALIZED (
        SELECT *, CASE WHEN NOT decided THEN NULL WHEN id IN (SELECT id FROM head) THEN true ELSE (
            SELECT false FROM pgherald._backlog b WHERE b.id = e.id AND b.queue = q AND b.key = (SELECT key FROM pgherald._jobs WHERE id = e.id)
            FOR UPDATE SKIP LOCKED) END AS is_head -- NULL: not locked
        FROM ended e
    ), again AS (
        INSERT INTO pgherald._rechecks SELECT clock_timestamp(), predecessor, id, queue FROM locked WHERE is_head IS NULL
    ), dropped AS (
        DELETE FROM pgherald._waits WHERE ctid = ANY (ARRAY(SELECT tid FROM locked WHERE is_head IS NOT NULL))
    )
    SELECT array_agg(id) FILTER (WHERE is_head IS NOT NULL), ARRAY(SELECT tid FROM head), array_agg(id) FILTER (WHERE NOT is_head),
           array_agg(id) FILTER (WHERE is_head IS NOT NULL AND lost), array_agg(predecessor) FILTER (WHERE is_head IS NOT NULL AND lost),
           array_agg(DISTINCT queue) FILTER (WHERE queue <> q), count(*) FILTER (WHERE is_head IS NULL AND queue = q) > 0
    INTO met, heads, behind, doomed, causes, others, undecided FROM locked;

    FOR i IN 1..coalesce(cardinality(doomed), 0) LOOP
        PERFORM pgherald._withdraw(j, false, causes[i]) FROM pgherald._jobs j WHERE id = doomed[i];
    END LOOP;
    IF met IS NOT NULL THEN
        readied := pgherald._free(q, met, heads, behind);
    END IF;
    IF others IS NOT NULL THEN
        PERFORM pgherald._ring('pgherald_jobs_' || other) FROM unnest(others) other;
    END IF;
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
