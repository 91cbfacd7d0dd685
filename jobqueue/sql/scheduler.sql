-- The scheduler's steps. The loops over queues cost one index probe a queue.

-- _ring_ready rings each queue that a claim might get something from.
CREATE OR REPLACE FUNCTION pgherald._ring_ready() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    q      text := '';
    marked text;
BEGIN
    LOOP
        -- Stopping short of a queue that has a mark spares stepping over its dead entries.
        marked := least((SELECT queue FROM pgherald._marks WHERE queue > q ORDER BY queue LIMIT 1),
                        (SELECT queue FROM pgherald._rounds WHERE queue > q ORDER BY queue LIMIT 1));
        -- One statement, so that a hint that is turning into a head is seen as one or the other.
        q := least(marked,
            (SELECT queue FROM pgherald._heads WHERE state = 'ready' AND tenant IS NULL AND queue > q AND queue < coalesce(marked, '~')
             ORDER BY queue LIMIT 1),
            (SELECT queue FROM pgherald._hints WHERE queue > q AND queue < coalesce(marked, '~') ORDER BY queue LIMIT 1),
            (SELECT queue FROM pgherald._rechecks WHERE queue > q AND queue < coalesce(marked, '~') ORDER BY queue LIMIT 1));
        EXIT WHEN q IS NULL;
        IF (CASE WHEN q = marked THEN pgherald._worth_a_claim(q) ELSE NOT pgherald._held_back(q) END) THEN
            PERFORM pg_notify('pgherald_jobs_' || q, '');
        END IF;
    END LOOP;
END $$;

-- _ring_all is for a new scheduler, whose predecessor may have died owing a ring.
CREATE OR REPLACE FUNCTION pgherald._ring_all() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    q text := '';
BEGIN
    LOOP
        q := least((SELECT queue FROM pgherald._heads WHERE state = 'ready' AND tenant IS NULL AND queue > q ORDER BY queue LIMIT 1),
                   (SELECT queue FROM pgherald._rounds WHERE queue > q ORDER BY queue LIMIT 1),
                   (SELECT queue FROM pgherald._heads WHERE state <> 'ready' AND queue > q ORDER BY queue LIMIT 1),
                   (SELECT queue FROM pgherald._hints WHERE queue > q ORDER BY queue LIMIT 1),
                   (SELECT queue FROM pgherald._outcomes WHERE queue > q ORDER BY queue LIMIT 1));
        EXIT WHEN q IS NULL;
        PERFORM pg_notify('pgherald_jobs_' || q, '');
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgherald._unsettled_queues() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    q      text := '';
    marked text;
BEGIN
    LOOP
        marked := (SELECT queue FROM pgherald._marks WHERE queue > q ORDER BY queue LIMIT 1); -- as in _ring_ready
        q := least(marked, (SELECT queue FROM pgherald._hints WHERE queue > q AND queue < coalesce(marked, '~') ORDER BY queue LIMIT 1),
                   (SELECT queue FROM pgherald._rechecks WHERE queue > q AND queue < coalesce(marked, '~') ORDER BY queue LIMIT 1));
        EXIT WHEN q IS NULL;
        IF q IS DISTINCT FROM marked OR pgherald._has_hints(pgherald._mark(q), q)
            OR EXISTS (SELECT FROM pgherald._rechecks WHERE queue = q) THEN
            RETURN NEXT q;
        END IF;
    END LOOP;
END $$;

-- _tick does what is due, and returns how long nothing more will be: a second at most. With much to do it
-- returns early, so that the scheduler's other steps get their turn.
CREATE OR REPLACE FUNCTION pgherald._tick() RETURNS interval LANGUAGE plpgsql AS $$
DECLARE
    t       timestamptz := clock_timestamp();
    wake    timestamptz := t + interval '1 second';
    soon    CONSTANT timestamptz := t + interval '50 milliseconds'; -- for what waits for a lock
    most    CONSTANT int := 100; -- queues to lock: Postgres has room for a few thousand locks in all
    visited int := 0;
    q       text;
    marked  text;
    drained record;
    settled record;
    opens   timestamptz;
BEGIN
    IF pgherald._fire_schedules(t) THEN
        wake := t;
    END IF;
    settled := pgherald._pass_signals();
    wake := CASE WHEN settled.more THEN t WHEN settled.undecided THEN least(wake, soon) ELSE wake END;
    PERFORM pgherald._judge_unseen();

    -- Without this, a delayed job with a key would have no head, and so no timer, until some claim.
    -- In random order, so that busy queues cannot take every turn.
    FOR q IN SELECT * FROM pgherald._unsettled_queues() ORDER BY random() LOOP
        visited := visited + 1;
        IF visited > most OR visited > 1 AND clock_timestamp() > t + interval '250 milliseconds' THEN
            wake := t;
            EXIT;
        END IF;
        IF pg_try_advisory_xact_lock(1885825125, hashtext(q)) THEN
            settled := pgherald._settle_waits(q, 'infinity', NULL);
            drained := pgherald._drain(q, 2000, 'infinity', NULL);
            IF settled.readied + drained.readied > 0 THEN
                PERFORM pgherald._ring('pgherald_jobs_' || q);
            END IF;
            IF settled.more AND NOT settled.undecided THEN
                wake := t;
            END IF;
            CONTINUE WHEN NOT pgherald._has_hints(pgherald._mark(q), q) AND NOT EXISTS (SELECT FROM pgherald._rechecks WHERE queue = q);
        END IF;
        wake := least(wake, soon);
    END LOOP;

    FOR q, opens IN
        SELECT queue, (SELECT opens_at FROM pgherald._tenants WHERE queue = r.queue AND opens_at > r.opened_until ORDER BY opens_at LIMIT 1)
        FROM pgherald._rounds r WHERE queue > ''
    LOOP
        IF opens > t THEN
            wake := least(wake, opens);
        ELSIF opens <= t AND NOT pgherald._held_back(q) THEN
            PERFORM pgherald._ring('pgherald_jobs_' || q);
            wake := least(wake, (SELECT opens_at FROM pgherald._tenants WHERE queue = q AND opens_at > t ORDER BY opens_at LIMIT 1));
        END IF;
    END LOOP;

    FOR q, opens IN SELECT queue, (pgherald._allowance(l, t)).opens_at FROM pgherald._limits l WHERE rate IS NOT NULL LOOP
        wake := least(wake, opens);
        IF opens IS NULL AND pgherald._worth_a_claim(q) THEN
            PERFORM pgherald._ring('pgherald_jobs_' || q);
        END IF;
    END LOOP;

    q := '';
    LOOP
        marked := (SELECT queue FROM pgherald._marks WHERE queue > q ORDER BY queue LIMIT 1); -- as in _ring_ready
        q := least(marked, (SELECT queue FROM pgherald._heads WHERE state <> 'ready' AND queue > q AND queue < coalesce(marked, '~') ORDER BY queue LIMIT 1));
        EXIT WHEN q IS NULL;
        IF pgherald._fire_timers(q, t) THEN
            wake := t;
        END IF;
        wake := least(wake, (SELECT min(due) FROM pgherald._heads
            WHERE queue = q AND state IN ('delayed', 'running', 'revoked') AND due > t AND due < wake));
    END LOOP;

    RETURN least(wake, (SELECT min(deadline) FROM pgherald._heartbeats WHERE deadline > t),
                 (SELECT min(next_at) FROM pgherald._schedules WHERE next_at > t)) - clock_timestamp();
END $$;

-- _prune deletes a batch of what has outlived its retention, and returns whether there is more.
CREATE OR REPLACE FUNCTION pgherald._prune() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    batch   CONSTANT int := 2000;
    t       timestamptz := clock_timestamp();
    room    int := batch;
    deleted int;
    more    boolean;
    rule    record;
    cutoff  timestamptz;
    ids     bigint[];
BEGIN
    -- In random order, so that a busy queue cannot take every batch.
    FOR rule IN SELECT q, outcome FROM pgherald._finished_queues() q, unnest(enum_range(NULL::pgherald._outcome)) outcome ORDER BY random() LOOP
        cutoff := t - pgherald._setting('keep_' || rule.outcome, rule.q);
        ids := ARRAY(SELECT id FROM pgherald._outcomes WHERE queue = rule.q AND status = rule.outcome AND finished_at < cutoff
                     ORDER BY finished_at LIMIT room FOR UPDATE SKIP LOCKED);
        CONTINUE WHEN ids = '{}';
        PERFORM pgherald._forget(rule.q, rule.outcome, ids);
        room := room - cardinality(ids);
        EXIT WHEN room = 0;
    END LOOP;

    DELETE FROM pgherald._dedupe WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._dedupe WHERE expires_at < t ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    more := room = 0 OR deleted = batch;

    cutoff := t - pgherald._setting('keep_inbox', '');
    DELETE FROM pgherald._inbox WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._inbox WHERE seen_at < cutoff ORDER BY seen_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    more := more OR deleted = batch;

    DELETE FROM pgherald._removed WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._removed WHERE at < t - interval '30 days' ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    more := more OR deleted = batch;

    more := pgherald._prune_signals(batch) OR more;

    WITH old AS (
        DELETE FROM pgherald._forgotten WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM pgherald._forgotten WHERE at < t - interval '30 days' ORDER BY at LIMIT batch FOR UPDATE SKIP LOCKED))
            RETURNING *
    ), merged AS (
        INSERT INTO pgherald._forgotten AS f SELECT 0, 'infinity', int8multirange(int8range(0, max(upper(old.ids)))) FROM old
        HAVING count(*) > 0
        ON CONFLICT (first_id) DO UPDATE SET ids = f.ids + excluded.ids
    )
    SELECT more OR count(*) = batch INTO more FROM old;

    DELETE FROM pgherald._tenants WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._tenants WHERE opens_at IS NULL AND keep_until < t ORDER BY keep_until LIMIT batch
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    more := more OR deleted = batch;

    -- A job that is still passed over is noted again.
    DELETE FROM pgherald._passed_over WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._passed_over WHERE id > 0 AND at < t - interval '1 minute' FOR UPDATE SKIP LOCKED));

    -- Claims add a row at most to these, so there are few to delete.
    DELETE FROM pgherald._marks WHERE queue > '' AND expires_at < t - interval '30 seconds';
    FOR rule IN
        WITH RECURSIVE counted(q) AS (
            SELECT min(queue) FROM pgherald._starts
            UNION ALL SELECT (SELECT min(queue) FROM pgherald._starts WHERE queue > q) FROM counted WHERE q IS NOT NULL)
        SELECT q, t - coalesce((SELECT per FROM pgherald._limits WHERE queue = q), '0') - interval '1 second' AS cutoff FROM counted
    LOOP
        DELETE FROM pgherald._starts WHERE queue = rule.q AND at < rule.cutoff;
    END LOOP;

    DELETE FROM pgherald._heartbeats WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgherald._heartbeats b
        WHERE (SELECT true FROM pgherald._heads h WHERE h.id = b.id AND h.attempt = b.attempt) IS NULL
        LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN pgherald._prune_published() OR more OR deleted = batch;
END $$;

-- _shut_gate waits a moment for the silent transactions (see _ring) to end, and returns whether
-- the session now holds the gate. While it waits, new transactions ring for themselves.
CREATE OR REPLACE FUNCTION pgherald._shut_gate() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM pg_advisory_lock(1885825124, 3);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    -- The timeout can strike just after the grant.
    RETURN EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid() AND granted
                   AND (classid, objid, objsubid) = (1885825124, 3, 2) AND mode = 'ExclusiveLock');
END $$;

CALL pgherald._publish('_ring_ready', '_ring_all', '_tick', '_prune', '_shut_gate');
