-- The rule that keeps a key from being stranded: a transaction that may leave a key
-- with jobs and no head either adds a hint, or gives it a head under the queue's lock.
-- Hints are consumed only under that lock, with a snapshot taken after it was granted.
-- Whoever holds the lock skips locked rows, and so never waits for an application.
--
-- A hint with an empty key tells of heads that have become ready where a claim may not look: behind
-- the queue's mark (see marks.sql) or, if it has a tenant, in that tenant's line (see tenants.sql).
--
-- Beside an old transaction a key's finished jobs stay in the backlog's index, so the search for its next job
-- starts at the one that has just finished. A job with a lower id can appear later, by a late commit or
-- a retry. Its hint carries its id, and whoever consumes that hint while the key has a head leaves a straggler.
--
-- Even with LIMIT 1, Postgres compares every entry of the key on the index page, and for a key with many jobs that is
-- the dearest part of a claim. So the search first covers a few times the key's stride, and only then the rest.

CREATE OR REPLACE FUNCTION pgherald._hint(queue text, key text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF key IS NOT NULL THEN
        INSERT INTO pgherald._hints VALUES (clock_timestamp(), DEFAULT, queue, key);
        -- Always: the caller's snapshot may not show the successor.
        PERFORM pgherald._ring('pgherald_jobs_' || queue);
    END IF;
END $$;

-- _lowest_unnoticed returns an id below which no hint names a job. With many hints it does not read them all.
CREATE OR REPLACE FUNCTION pgherald._lowest_unnoticed(q text, most int) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN count(*) < most THEN min(id) ELSE 0 END FROM pgherald._first_hints(pgherald._mark(q), q, most, 'infinity'));
END $$;

-- _promote gives each of these headless keys its lowest job as head. floors has the ids of the jobs that the keys have
-- just finished, if known, and none is trusted above `ceiling`. strides are those jobs'. With a deadline, heads that could
-- start are created running. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._promote(q text, keys text[], turns timestamptz[], floors bigint[], strides int[], ceiling bigint,
    deadline timestamptz, t timestamptz, claimer text, under_limit boolean,
    OUT started pgherald._batch, OUT readied int, OUT has_tenants boolean) LANGUAGE plpgsql AS $$
DECLARE
    soonest timestamptz;
    news    pgherald._tenant_news[];
    calm    boolean := pg_try_advisory_xact_lock(1885825126, hashtext(q)); -- then no row is locked
BEGIN
    IF EXISTS (SELECT FROM pgherald._stragglers WHERE queue = q) THEN
        WITH noticed AS (DELETE FROM pgherald._stragglers WHERE queue = q AND key = ANY (keys) RETURNING id)
        SELECT least(ceiling, min(id)) INTO ceiling FROM noticed;
    END IF;
    WITH lowest AS MATERIALIZED (
        SELECT b.*, k.key, coalesce(k.turn, t) AS turn, deadline IS NOT NULL AND b.run_at <= t AND b.tenant IS NULL AS starts,
               calm OR (SELECT true FROM pgherald._backlog WHERE ctid = b.tid FOR UPDATE SKIP LOCKED) AS ours,
               CASE WHEN b.id - k.last BETWEEN 1 AND 1000000 THEN (b.id - k.last + coalesce(k.stride, b.id - k.last)) / 2 END AS stride
        FROM (
            -- The hints are read with this statement's snapshot, so they account for every row that it sees.
            SELECT key, turn, last, stride, last + 4 * stride AS near, CASE WHEN last IS NULL THEN 0 ELSE
                least(last, ceiling, (SELECT pgherald._lowest_unnoticed(q, 4 * cardinality(keys) + 100))) END AS floor
            FROM unnest(keys, turns, floors, strides) k(key, turn, last, stride) OFFSET 0
        ) k, LATERAL (
            (SELECT ctid AS tid, id, run_at, priority, attempt, attempts_left, tenant, unique_key FROM pgherald._backlog
             WHERE k.near IS NOT NULL AND queue = q AND key = k.key AND id >= k.floor AND id < k.near ORDER BY id LIMIT 1)
            UNION ALL -- runs in order, since a statement that writes has no parallel plan
            (SELECT ctid, id, run_at, priority, attempt, attempts_left, tenant, unique_key FROM pgherald._backlog
             WHERE queue = q AND key = k.key AND id >= coalesce(k.near, k.floor) ORDER BY id LIMIT 1)
            LIMIT 1) b
    ), being_changed AS (
        -- A cancellation may roll back, so the next job must not overtake.
        INSERT INTO pgherald._hints SELECT t, priority, q, key FROM lowest
        WHERE NOT calm AND ours IS NULL AND (unique_key IS NULL OR run_at > t OR pgherald._pass_over(id, attempt))
    ), moved AS (
        DELETE FROM pgherald._backlog WHERE ctid = ANY (ARRAY(SELECT tid FROM lowest WHERE ours))
    ), head AS (
        INSERT INTO pgherald._heads
        SELECT id, CASE WHEN starts THEN deadline ELSE greatest(run_at, turn) END,
               CASE WHEN starts THEN 'running'::pgherald._state WHEN run_at > t THEN 'delayed' ELSE 'ready' END,
               priority, attempt + starts::int, attempts_left - starts::int, q, key,
               0, under_limit, CASE WHEN starts THEN t END, CASE WHEN starts THEN claimer END, tenant, unique_key, NULL, stride
        FROM lowest WHERE ours
    )
    SELECT array_agg(id) FILTER (WHERE starts), array_agg(attempt + 1) FILTER (WHERE starts),
           array_agg(attempts_left - 1) FILTER (WHERE starts), array_agg(id) FILTER (WHERE starts AND unique_key IS NOT NULL),
           count(*) FILTER (WHERE NOT starts AND run_at <= t), min(greatest(run_at, turn)) FILTER (WHERE run_at > t),
           array_agg((tenant, priority, greatest(run_at, turn))::pgherald._tenant_news) FILTER (WHERE tenant IS NOT NULL AND run_at <= t)
    INTO started.ids, started.attempts, started.attempts_left, started.unique_ids, readied, soonest, news FROM lowest WHERE ours;
    IF soonest IS NOT NULL THEN
        PERFORM pgherald._announce(q, soonest, t);
    END IF;
    has_tenants := news IS NOT NULL;
    IF has_tenants THEN
        PERFORM pgherald._wake_tenants(q, news);
    END IF;
END $$;

-- _note_stragglers is for keys that have a head, and a job in the backlog whose id is not higher. A head that waits for others
-- goes back to the backlog, since it may be waiting for that very job. It returns the keys of those. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._note_stragglers(q text, keys text[], ids bigint[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    late record;
    head record;
BEGIN
    INSERT INTO pgherald._stragglers SELECT id, q, key FROM unnest(keys, ids) s(key, id) ON CONFLICT DO NOTHING;
    FOR late IN SELECT * FROM unnest(keys, ids) s(key, id) LOOP
        SELECT id, due, turned_back INTO head FROM pgherald._heads WHERE queue = q AND key = late.key LIMIT 1;
        CONTINUE WHEN isfinite(head.due) OR head.turned_back;
        PERFORM FROM pgherald._heads WHERE id = head.id FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            PERFORM pgherald._demote(head.id);
            RETURN NEXT late.key;
        ELSE
            INSERT INTO pgherald._hints VALUES (clock_timestamp(), DEFAULT, q, late.key, late.id);
        END IF;
    END LOOP;
END $$;

-- _demote puts a pending head, which the caller has locked, back in the backlog.
CREATE OR REPLACE FUNCTION pgherald._demote(job bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    head pgherald._heads;
BEGIN
    DELETE FROM pgherald._heads WHERE id = job RETURNING * INTO head;
    INSERT INTO pgherald._backlog
    VALUES (job, head.due, head.priority, head.attempt, head.attempts_left, head.queue, head.key, head.tenant, head.unique_key);
    IF head.unique_key IS NOT NULL THEN
        PERFORM pgherald._tell_waiting(head.queue, ARRAY[job]); -- a twin waits only for a head
    END IF;
END $$;

-- _overtaking_hints returns a few hints of each tenant, so that one tenant's many keys hide no other's.
CREATE OR REPLACE FUNCTION pgherald._overtaking_hints(q text, batch int) RETURNS tid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY(
        WITH RECURSIVE named(tenant) AS (
            (SELECT tenant FROM pgherald._hints WHERE queue = q AND tenant > '' ORDER BY tenant LIMIT 1)
            UNION ALL
            SELECT (SELECT tenant FROM pgherald._hints WHERE queue = q AND tenant > n.tenant ORDER BY tenant LIMIT 1)
            FROM named n WHERE n.tenant IS NOT NULL)
        SELECT tenant FROM named WHERE tenant IS NOT NULL LIMIT least(batch, 200));
BEGIN
    -- The range, unlike an equality, leaves the primary key no use for this order.
    RETURN ARRAY(SELECT h.tid FROM unnest(names) name, LATERAL (
        SELECT ctid AS tid FROM pgherald._hints WHERE queue = q AND tenant BETWEEN name AND name
        ORDER BY tenant, priority, turn LIMIT batch / cardinality(names)) h);
END $$;

-- _drain consumes about `batch` hints, none later than the horizon, and counts the keys that lacked a head. Hints without
-- a priority may hide an urgent job, so they go first; they are not counted, or they could crowd out new keys. The caller
-- sees to the keys in `spared`, whose hints name no job below `ceiling`. A batch that has grown to get past
-- repeats takes at most `beyond` hints of a later priority than its first. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._drain(q text, batch int, horizon timestamptz, spared text[], beyond int DEFAULT NULL,
    OUT headless int, OUT readied int, OUT more boolean, OUT ceiling bigint) LANGUAGE plpgsql AS $$
DECLARE
    mark      CONSTANT pgherald._marks := pgherald._mark(q);
    tids      tid[];
    found_at  int[]; -- their priorities, ascending
    taken     int;
    keys      text[];
    turns     timestamptz[];
    first     timestamptz;
    late_keys text[];
    late_ids  bigint[];
    news      pgherald._tenant_news[];
BEGIN
    SELECT coalesce(array_agg(tid), '{}'), array_agg(priority) INTO tids, found_at FROM pgherald._first_hints(mark, q, batch, horizon);
    taken := least(batch, width_bucket(found_at[1], found_at) + beyond);
    more := cardinality(tids) >= taken;
    tids := tids[:taken];
    headless := 0;
    readied := 0;
    IF more THEN
        tids := tids || pgherald._overtaking_hints(q, batch);
    ELSIF tids = '{}' THEN
        RETURN;
    END IF;
    WITH hint AS (
        DELETE FROM pgherald._hints WHERE ctid = ANY (tids) RETURNING *
    ), hinted AS MATERIALIZED (
        -- A revoked head's own job may be in the backlog again.
        SELECT *, (SELECT id + (state = 'revoked')::int FROM pgherald._heads
            WHERE NOT is_spared AND queue = q AND key = k.key LIMIT 1) AS head
        FROM (SELECT key, key IN (SELECT unnest(spared)) AS is_spared, min(turn) AS turn, min(id) AS id, max(priority) AS priority
              FROM hint WHERE key <> '' GROUP BY key) k
    )
    SELECT array_agg(key) FILTER (WHERE head IS NULL AND NOT is_spared), array_agg(turn) FILTER (WHERE head IS NULL AND NOT is_spared),
           count(*) FILTER (WHERE head IS NULL AND NOT is_spared AND priority > -2147483648),
           least(min(turn) FILTER (WHERE head IS NULL AND NOT is_spared), (SELECT min(ready_since) FROM hint WHERE tenant IS NULL)),
           min(id) FILTER (WHERE is_spared), array_agg(key) FILTER (WHERE id < head), array_agg(id) FILTER (WHERE id < head),
           (SELECT array_agg((tenant, ready_priority, ready_since)::pgherald._tenant_news) FROM hint WHERE key = '' AND tenant IS NOT NULL)
    INTO keys, turns, headless, first, ceiling, late_keys, late_ids, news FROM hinted;
    IF late_keys IS NOT NULL THEN
        keys := nullif(keys || ARRAY(SELECT pgherald._note_stragglers(q, late_keys, late_ids)), '{}');
    END IF;
    IF keys IS NOT NULL THEN
        readied := (pgherald._promote(q, keys, turns, NULL, NULL, NULL, NULL, clock_timestamp(), NULL, false)).readied;
    END IF;
    IF first IS NOT NULL THEN
        PERFORM pgherald._rewind(q, first);
    END IF;
    IF news IS NOT NULL THEN
        readied := readied + pgherald._wake_tenants(q, news);
    END IF;
END $$;

-- _drain_for does a claim's share of the hints, and returns what _drain does. It stops at about n keys, so that a backlog
-- of keys costs nothing, but reads past any number of repeats, so that a deep key hides nobody. Each hint is read once.
CREATE OR REPLACE FUNCTION pgherald._drain_for(q text, n int, spared text[], OUT readied int, OUT more boolean, OUT ceiling bigint)
LANGUAGE plpgsql AS $$
DECLARE
    wanted  int := greatest(n, 16);
    batch   int := wanted + 32; -- some will not count
    started timestamptz := clock_timestamp();
    horizon timestamptz := 'infinity';
    drained record;
BEGIN
    readied := 0;
    LOOP
        drained := pgherald._drain(q, batch, horizon, spared, greatest(n, 16));
        readied := readied + drained.readied;
        more := drained.more;
        ceiling := least(ceiling, drained.ceiling);
        wanted := wanted - drained.headless;
        EXIT WHEN NOT more OR n = 0;
        IF wanted <= 0 THEN
            EXIT WHEN readied >= n OR pgherald._count_ready(q, n) = n;
        END IF;
        batch := least(2 * batch, 4000);
        horizon := started; -- or newer hints could keep this loop going
    END LOOP;
END $$;
