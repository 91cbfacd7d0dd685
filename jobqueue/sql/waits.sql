-- A job that waits for others is delayed until 'infinity', so it keeps its place in its key, and has
-- a row in _waits for each predecessor. Those rows are guarded by the lock on its head or backlog row.
--
-- Neither an enqueue nor the end of a predecessor waits for the other, so each may miss the other.
-- Both therefore only add rechecks, which _settle_waits consumes under the waiting job's queue's lock.
-- It drops an enqueue's recheck once it is sure that whoever ends the predecessor will see the wait.
--
-- A predecessor that is nowhere to be seen, and was never removed, belongs to a transaction that is open or has rolled back.
-- The wait stands, and _judge_unseen looks again once every transaction of that time has ended.

-- Unlike a row, a sequence shows in every snapshot. It spares the end of a job the search for waits where there have never been any.
CREATE OR REPLACE FUNCTION pgherald._any_job_has_waited() RETURNS boolean LANGUAGE sql
RETURN pg_sequence_last_value('pgherald._waits_used') IS NOT NULL;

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
CREATE OR REPLACE FUNCTION pgherald._add_waits(job bigint, q text, predecessors bigint[], succeed boolean, on_failure text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- There a read would make the transaction conflict with others.
    blind CONSTANT boolean := current_setting('transaction_isolation') = 'serializable';
BEGIN
    IF NOT pgherald._any_job_has_waited() THEN
        PERFORM nextval('pgherald._waits_used');
    END IF;
    WITH added AS (
        INSERT INTO pgherald._waits SELECT DISTINCT p, job, succeed, q, on_failure FROM unnest(predecessors) p
        ON CONFLICT DO NOTHING RETURNING predecessor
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

-- _was_forgotten returns whether the job has completed and been removed since.
CREATE OR REPLACE FUNCTION pgherald._was_forgotten(job bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._forgotten WHERE first_id BETWEEN job >> 10 << 10 AND job AND ids @> job)
        OR EXISTS (SELECT FROM pgherald._forgotten WHERE first_id = 0 AND ids @> job);
END $$;

-- _status returns how a job has ended, or 'unfinished', or NULL if it is nowhere to be seen. A job that a failure before
-- it has cancelled, or that has failed and been removed, is 'abandoned'.
CREATE OR REPLACE FUNCTION pgherald._status(job bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT CASE WHEN by_failure THEN 'abandoned' ELSE status::text END FROM pgherald._outcomes WHERE id = job),
        (SELECT 'unfinished' FROM pgherald._jobs WHERE id = job),
        (SELECT CASE WHEN by_failure THEN 'abandoned' ELSE 'cancelled' END FROM pgherald._removed WHERE id = job),
        CASE WHEN pgherald._was_forgotten(job) THEN 'completed' END);
END $$;

-- _verdict says what a predecessor's status means for a job: its wait is 'met', the job is 'lost', or it has to 'wait'.
CREATE OR REPLACE FUNCTION pgherald._verdict(status text, if_failed text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN status = 'completed' OR status IN ('failed', 'abandoned') AND if_failed = 'run' THEN 'met'
    WHEN status IN ('cancelled', 'abandoned') OR status = 'failed' AND if_failed = 'cancel' THEN 'lost'
    ELSE 'wait' END;

CREATE OR REPLACE FUNCTION pgherald._not_completed(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT p FROM unnest(ids) p WHERE pgherald._status(p) IS DISTINCT FROM 'completed');
END $$;

-- _lost_predecessor returns one of these jobs that cancels a job which waits for it, if any does.
CREATE OR REPLACE FUNCTION pgherald._lost_predecessor(ids bigint[], if_failed text) RETURNS TABLE (id bigint, by_failure boolean)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT p, status <> 'cancelled' FROM (SELECT p, pgherald._status(p) AS status FROM unnest(ids) p OFFSET 0) predecessor
    WHERE pgherald._verdict(status, if_failed) = 'lost' LIMIT 1;
END $$;

-- results_of returns the jobs of a job's `after`, in that order.
CREATE OR REPLACE FUNCTION pgherald.results_of(job_id bigint)
RETURNS TABLE (id bigint, status text, result jsonb) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    IF NOT EXISTS (SELECT FROM pgherald._jobs WHERE id = job_id) THEN
        RAISE SQLSTATE 'PH002' USING MESSAGE = format('job %s does not exist', coalesce(job_id::text, 'NULL'));
    END IF;
    RETURN QUERY SELECT p, coalesce(
            (SELECT status::text FROM pgherald._outcomes WHERE id = p),
            (SELECT 'in_progress' FROM pgherald._heads WHERE id = p AND state::text = 'running'),
            CASE pgherald._status(p) WHEN 'completed' THEN 'completed' WHEN 'abandoned' THEN 'failed' WHEN 'cancelled' THEN 'cancelled' END,
            'pending'),
        coalesce((SELECT result FROM pgherald._outcomes WHERE id = p), (SELECT result FROM pgherald._kept_results WHERE id = p))
    FROM unnest((SELECT after FROM pgherald._options WHERE id = job_id)) WITH ORDINALITY given(p, place) GROUP BY p ORDER BY min(place);
END $$;

-- _tell_waiting follows the statement that ended or removed these jobs of the queue q.
CREATE OR REPLACE FUNCTION pgherald._tell_waiting(q text, ended bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    waiting text;
BEGIN
    IF NOT pgherald._any_job_has_waited() THEN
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

-- _fate returns a job's _status, or NULL while a transaction may be changing that
-- and may already have looked for waits. A row that nobody has ever locked needs no lock to tell.
-- FOR KEY SHARE would wait, despite SKIP LOCKED, for a transaction that has updated a row and then deleted it.
CREATE OR REPLACE FUNCTION pgherald._fate(wanted bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    job   record;
    place record;
BEGIN
    SELECT queue, key INTO job FROM pgherald._jobs WHERE id = wanted;
    IF NOT FOUND THEN
        IF wanted < 0 THEN
            RETURN 'cancelled'; -- a revoked head
        ELSIF pgherald._status(wanted) <> 'unfinished' THEN
            RETURN pgherald._status(wanted);
        END IF;
        INSERT INTO pgherald._unseen VALUES (pg_current_xact_id(), wanted) ON CONFLICT DO NOTHING;
        RETURN 'unfinished';
    END IF;
    SELECT xmax = '0' AS untouched, status, by_failure INTO place FROM pgherald._outcomes WHERE id = wanted;
    IF FOUND THEN
        IF place.untouched OR place.status <> 'failed' THEN
            RETURN CASE WHEN place.by_failure THEN 'abandoned' ELSE place.status::text END;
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

-- _judge_unseen cancels what waits for a job whose transaction has rolled back. A transaction that has committed may have ended
-- its job before the wait was there, so that gets a recheck too.
CREATE OR REPLACE FUNCTION pgherald._judge_unseen() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
BEGIN
    -- A number beyond the snapshot comes from another cluster.
    WITH due AS (
        DELETE FROM pgherald._unseen WHERE noted_by > '0' AND noted_by IS DISTINCT FROM pg_current_xact_id_if_assigned()
          AND (noted_by < pg_snapshot_xmin(pg_current_snapshot()) OR noted_by > pg_snapshot_xmax(pg_current_snapshot())) RETURNING id)
    SELECT array_agg(DISTINCT id) INTO ids FROM due;
    IF ids IS NOT NULL THEN
        INSERT INTO pgherald._removed SELECT p, clock_timestamp() FROM unnest(ids) p WHERE pgherald._status(p) IS NULL
        ON CONFLICT DO NOTHING;
        PERFORM pgherald._tell_waiting(NULL, ids);
    END IF;
END $$;

-- _free gives their own start back to those of these jobs that wait no more, and returns how many heads became ready. `ended` has a
-- wait of each that has just been dropped. The caller has locked their rows; heads has the rows of those that are not in the backlog.
CREATE OR REPLACE FUNCTION pgherald._free(q text, ids bigint[], ended bigint[], heads tid[], behind bigint[])
RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    t       timestamptz := clock_timestamp();
    -- Outwards from that wait, since a scan from one end would step over all the dead ones of a large fan-in, each time.
    waiting bigint[] := ARRAY(SELECT job FROM unnest(ids, ended) m(job, last) WHERE coalesce(
        (SELECT true FROM pgherald._waits WHERE id = job AND -predecessor < -last ORDER BY -predecessor DESC LIMIT 1),
        (SELECT true FROM pgherald._waits WHERE id = job AND -predecessor > -last ORDER BY -predecessor LIMIT 1)));
    later   bigint[] := ARRAY(SELECT id FROM pgherald._jobs WHERE id = ANY (ids) AND run_at > t);
    readied int;
    soonest timestamptz;
    news    pgherald._tenant_news[];
BEGIN
    WITH freed AS (
        UPDATE pgherald._heads SET state = 'ready', due = t
        WHERE ctid = ANY (heads) AND NOT isfinite(due) AND id NOT IN (SELECT unnest(waiting || later)) RETURNING tenant, priority
    )
    SELECT count(*), array_agg((tenant, priority, t)::pgherald._tenant_news) FILTER (WHERE tenant IS NOT NULL) INTO readied, news
    FROM freed;
    IF news IS NOT NULL THEN
        PERFORM pgherald._wake_tenants(q, news);
    END IF;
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
    lasts  bigint[];
    heads  tid[];
    behind bigint[];
    doomed bigint[];
    causes bigint[];
    failed boolean[];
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
            (SELECT 'completed' FROM pgherald._outcomes WHERE id = predecessor AND status::text = 'completed'),
                pgherald._fate(predecessor)) AS fate
        FROM recheck WHERE predecessor NOT IN (
            SELECT id FROM pgherald._heads
            WHERE id = ANY (ARRAY(SELECT predecessor FROM recheck WHERE isfinite(at))) AND xmax = '0' AND state::text <> 'revoked')
    ), ended AS MATERIALIZED (
        SELECT ctid AS tid, predecessor, id, queue, false AS lost, false AS by_failure, queue = q AS decided
        FROM pgherald._waits WHERE predecessor = ANY (completed)
        UNION ALL
        SELECT w.tid, w.predecessor, w.id, queue, must_succeed AND pgherald._verdict(fate, if_failed) = 'lost', fate <> 'cancelled',
               queue = q AND fate IS NOT NULL AND NOT twin_has_head
        FROM judged r, LATERAL (
            -- A twin that was cancelled as it ran has a head until its handler stops.
            SELECT ctid AS tid, *, NOT must_succeed
                AND (SELECT true FROM pgherald._heads WHERE id = r.predecessor) IS NOT NULL AS twin_has_head
            FROM pgherald._waits WHERE predecessor = r.predecessor AND id BETWEEN coalesce(r.id, 0) AND coalesce(r.id, 9223372036854775807)
            ORDER BY predecessor, id OFFSET 0) w
        WHERE fate IS NULL OR CASE WHEN must_succeed THEN pgherald._verdict(fate, if_failed) <> 'wait'
                                   ELSE fate <> 'unfinished' OR NOT twin_has_head END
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
    ), skipped AS (
        SELECT count(pgherald._pass_over(id, attempt)) FROM pgherald._heads
        WHERE id = ANY (ARRAY(SELECT id FROM locked WHERE decided AND is_head IS NULL)) AND coalesce(unique_key, '') <> ''
    )
    SELECT array_agg(id), array_agg(last), ARRAY(SELECT tid FROM head), array_agg(id) FILTER (WHERE NOT is_head),
           array_agg(id) FILTER (WHERE cause IS NOT NULL), array_agg(cause) FILTER (WHERE cause IS NOT NULL),
           array_agg(by_failure) FILTER (WHERE cause IS NOT NULL), (SELECT array_agg(DISTINCT queue) FROM locked WHERE queue <> q),
           (SELECT count(*) > 0 FROM locked, skipped WHERE is_head IS NULL AND queue = q)
    INTO met, lasts, heads, behind, doomed, causes, failed, others, undecided
    FROM (SELECT id, max(predecessor) AS last, bool_and(is_head) AS is_head,
                 min(predecessor) FILTER (WHERE lost) AS cause, bool_and(by_failure) FILTER (WHERE lost) AS by_failure
          FROM locked WHERE is_head IS NOT NULL GROUP BY id) job;

    FOR i IN 1..coalesce(cardinality(doomed), 0) LOOP
        PERFORM pgherald._withdraw(j, false, causes[i], failed[i]) FROM pgherald._jobs j WHERE id = doomed[i];
        more := true; -- others may have waited for it
    END LOOP;
    IF met IS NOT NULL THEN
        readied := pgherald._free(q, met, lasts, heads, behind);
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
        EXIT WHEN pgherald._count_ready(q, n) = n OR readied >= n OR clock_timestamp() > started + interval '5 seconds';
    END LOOP;
    PERFORM pgherald._ring('pgherald_jobs_' || q);
    RETURN readied;
END $$;

CALL pgherald._publish('results_of');
