-- Tenants take turns. A tenant's ready heads stand in a line of their own, the index _heads_tenant, and its row in
-- _tenants says where that line begins and whether its limits let it start a job. A claim reads only the rows of open
-- tenants, the one that has waited longest first. So neither a full tenant's backlog nor the number of tenants costs it anything.
-- Jobs without a tenant take their turns as if they were one more tenant, which has no limits.
--
-- Only the holder of the queue's lock changes _tenants and _rounds. Anyone else who makes a tenant's head
-- ready, or ends its attempt, leaves a hint, which _drain passes to _wake_tenants.

-- _hint_tenant is for a head that has become ready with that priority and turn or, without them, for an attempt that has ended.
CREATE OR REPLACE FUNCTION pgherald._hint_tenant(queue text, tenant text, priority int, since timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF tenant IS NOT NULL THEN
        INSERT INTO pgherald._hints VALUES (clock_timestamp(), DEFAULT, queue, '', NULL, tenant, priority, since);
    END IF;
END $$;

-- _hint_tenant_once leaves one hint for a run of enqueues, or a claim would have to read one for each job of a bulk load.
CREATE OR REPLACE FUNCTION pgherald._hint_tenant_once(queue text, tenant text, priority int, since timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run CONSTANT text := concat_ws(' ', pg_current_xact_id(), queue, priority, tenant);
BEGIN
    IF since < now() OR current_setting('pgherald.hinted', true) IS DISTINCT FROM run THEN
        PERFORM pgherald._hint_tenant(queue, tenant, priority, least(since, now())), set_config('pgherald.hinted', run, true);
    END IF;
END $$;

-- _open_tenants lets the next claim look at these rows again, and returns their number. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._open_tenants(q text, tids tid[]) RETURNS int LANGUAGE plpgsql AS $$
BEGIN
    IF tids <> '{}' THEN
        WITH opened AS (UPDATE pgherald._tenants SET opens_at = '-infinity' WHERE ctid = ANY (tids) RETURNING priority, turn)
        UPDATE pgherald._rounds SET first_priority = o.priority, first_turn = o.turn
        FROM (SELECT * FROM opened ORDER BY priority, turn LIMIT 1) o
        WHERE queue = q AND (o.priority, o.turn) < (first_priority, first_turn);
    END IF;
    RETURN cardinality(tids);
END $$;

-- _make_room is for tenants whose attempts have ended. It returns how many had been full. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._make_room(q text, tenants text[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    full_ones text[] := ARRAY(
        SELECT tenant FROM pgherald._tenants WHERE queue = q AND opens_at = 'infinity'
        ORDER BY priority DESC, turn DESC LIMIT cardinality(tenants) / 8);
BEGIN
    -- If few are full, that spares looking up each of a large batch.
    IF cardinality(full_ones) < cardinality(tenants) / 8 THEN
        tenants := ARRAY(SELECT unnest(full_ones) INTERSECT SELECT unnest(tenants));
    END IF;
    -- coalesce leaves the planner only the primary key.
    RETURN pgherald._open_tenants(q, ARRAY(
        SELECT ctid FROM pgherald._tenants WHERE tenant = ANY (tenants) AND queue = q AND coalesce(opens_at, '-infinity') = 'infinity'));
END $$;

-- _wake_tenants takes in what _hint_tenant has told, and returns how many tenants may now start a job. News of the
-- tenant '' means that the limits have changed. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._wake_tenants(q text, news pgherald._tenant_news[]) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    -- New tenants go before the first in line, unless that has waited for long: a stream of them must not starve it.
    head_start CONSTANT interval := (
        SELECT least(latest - least(latest, (SELECT first_turn FROM pgherald._rounds WHERE queue = q)), '30 seconds') + '1 microsecond'
        FROM (SELECT max(since) FROM unnest(news)) newest(latest));
    ended      text[] := ARRAY(SELECT tenant FROM unnest(news) WHERE priority IS NULL);
    opened     int;
BEGIN
    PERFORM set_config('pgherald.hinted', '', true); -- the transaction may have consumed its own hint
    WITH woken AS (
        INSERT INTO pgherald._tenants AS t (opens_at, turn, first_due, first_id, keep_until, priority, queue, tenant)
        SELECT DISTINCT ON (tenant) '-infinity', since - head_start, since, 0, since, priority, q, tenant
        FROM unnest(news) WHERE priority IS NOT NULL ORDER BY tenant, priority, since
        ON CONFLICT (tenant, queue) DO UPDATE
        SET opens_at = coalesce(t.opens_at, '-infinity'), priority = excluded.priority, first_due = excluded.first_due, first_id = 0,
            turn = CASE WHEN t.opens_at IS NULL THEN greatest(t.turn, excluded.turn) ELSE t.turn END
        WHERE t.opens_at IS NULL OR (excluded.priority, excluded.first_due) <= (t.priority, t.first_due)
        RETURNING opens_at, priority, turn
    ), front AS (
        INSERT INTO pgherald._rounds AS r SELECT '-infinity', '-infinity', turn, priority, q FROM woken ORDER BY priority, turn LIMIT 1
        ON CONFLICT (queue) DO UPDATE SET first_priority = excluded.first_priority, first_turn = excluded.first_turn
        WHERE (excluded.first_priority, excluded.first_turn) < (r.first_priority, r.first_turn)
    )
    SELECT count(*) INTO opened FROM woken WHERE opens_at = '-infinity';
    IF '' = ANY (ended) THEN
        RETURN opened + pgherald._open_tenants(q, ARRAY(SELECT ctid FROM pgherald._tenants WHERE queue = q AND opens_at > '-infinity'));
    ELSIF ended <> '{}' THEN
        RETURN opened + pgherald._make_room(q, ended);
    END IF;
    RETURN opened;
END $$;

-- _tenants_open_at returns when a tenant of the queue may next start a job, if only time has to pass.
CREATE OR REPLACE FUNCTION pgherald._tenants_open_at(q text) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(
        (SELECT opens_at FROM pgherald._tenants
            WHERE queue = q AND opens_at = '-infinity' AND (priority, turn) >= (r.first_priority, r.first_turn)
         ORDER BY priority, turn LIMIT 1),
        (SELECT opens_at FROM pgherald._tenants WHERE queue = q AND opens_at > r.opened_until AND opens_at < 'infinity'
            ORDER BY opens_at LIMIT 1))
    FROM pgherald._rounds r WHERE queue = q);
END $$;

-- _serve starts, for each of these rows of _tenants, up to `share` jobs of no later priority than `worst`, as far as its limits
-- allow. `stuck` are the tenants that had room and got nothing. Needs the queue's lock.
--
-- For a rate, a tenant's starts are kept in groups of a 32nd of the period, and each counts as late as the last of its group.
CREATE OR REPLACE FUNCTION pgherald._serve(q text, tids tid[], share int, worst int, t timestamptz, lease interval, claimer text,
    under_limit boolean, OUT started pgherald._batch, OUT stuck text[], OUT soonest timestamptz) LANGUAGE plpgsql AS $$
DECLARE
    -- As variables, the states leave the planner no other index than that of tenants.
    ready      CONSTANT pgherald._state := 'ready';
    running    CONSTANT pgherald._state := 'running';
    served_at  CONSTANT timestamptz := clock_timestamp();
    exceptions CONSTANT boolean := EXISTS (SELECT FROM pgherald._tenant_limits WHERE queue = q AND tenant > '');
    usual      pgherald._tenant_limits;
BEGIN
    SELECT * INTO usual FROM pgherald._tenant_limits WHERE queue = q AND tenant = '';
    WITH served AS MATERIALIZED (
        SELECT *, ARRAY(
            SELECT ctid FROM pgherald._heads
            WHERE tenant = n.tenant AND queue = q AND state = n.ready AND (priority, due, id) >= (n.priority, n.first_due, n.first_id)
              AND priority <= worst AND (unique_key IS NULL OR xmax = '0' OR pgherald._lock_or_pass_over(ctid, id, attempt))
            ORDER BY priority, due, id LIMIT greatest(0, least(share, max_running - running_now, free_starts))
            FOR UPDATE SKIP LOCKED) AS heads
        FROM (
            SELECT *, ready AS ready, rate - (n.started - coalesce(starts_before[expired + 1], n.started)) AS free_starts,
                   -- Far from the limit, an upper bound is as good as a count.
                   CASE WHEN most_running::bigint + share < max_running THEN most_running WHEN max_running IS NOT NULL THEN (
                       SELECT count(*) FROM pgherald._heads WHERE tenant = n.tenant AND queue = q AND state >= running) END AS running_now
            FROM (
                SELECT n.ctid AS tid, n.tenant, priority, first_due, first_id, n.started, starts_at, starts_before, most_running,
                       CASE WHEN own.per IS NULL THEN usual.max_running ELSE own.max_running END AS max_running,
                       CASE WHEN own.per IS NULL THEN usual.rate ELSE own.rate END AS rate,
                       coalesce(own.per, usual.per, '1s') AS per,
                       width_bucket(t - coalesce(own.per, usual.per, '1s'), starts_at) AS expired
                FROM pgherald._tenants n LEFT JOIN LATERAL (
                    SELECT * FROM pgherald._tenant_limits WHERE exceptions AND queue = q AND tenant = n.tenant OFFSET 0) own ON true
                WHERE n.ctid = ANY (tids) OFFSET 0) n
            OFFSET 0) n
    ), claimed AS (
        UPDATE pgherald._heads SET state = 'running', due = t + lease, attempt = attempt + 1, attempts_left = attempts_left - 1,
            limited = under_limit OR exceptions OR usual.max_running IS NOT NULL, started_at = t, worker = claimer
        WHERE ctid = ANY (ARRAY(SELECT unnest(heads) FROM served))
        RETURNING id, attempt, attempts_left, unique_key
    ), moved AS (
        UPDATE pgherald._tenants n SET
            priority = coalesce(next.priority, s.priority), first_due = coalesce(next.due, s.first_due),
            first_id = coalesce(next.id, s.first_id),
            turn = CASE WHEN s.taken > 0 THEN served_at ELSE n.turn END,
            most_running = s.running_now + s.taken,
            keep_until = t + greatest(s.per, '1 minute'),
            opens_at = CASE
                WHEN next.id IS NULL THEN NULL
                WHEN s.taken >= s.free_starts THEN coalesce(s.starts_at[s.expired + 1], t) + s.per
                WHEN s.running_now + s.taken >= s.max_running THEN 'infinity'
                ELSE '-infinity' END,
            started = CASE WHEN s.counts THEN s.started + s.taken ELSE s.started END,
            starts_at = CASE WHEN s.counts THEN s.starts_at[s.expired + 1:s.groups - s.joins::int] || greatest(t, s.starts_at[s.groups])
                ELSE s.starts_at END,
            starts_before = CASE WHEN NOT s.counts THEN s.starts_before WHEN s.joins THEN s.starts_before[s.expired + 1:]
                ELSE s.starts_before[s.expired + 1:] || s.started END
        FROM (
            SELECT *, cardinality(heads) AS taken, rate IS NOT NULL AND heads <> '{}' AS counts, cardinality(starts_at) AS groups,
                   coalesce(starts_at[cardinality(starts_at)] >= date_bin(per / 32, t, 'epoch'), false) AS joins
            FROM served OFFSET 0) s
        LEFT JOIN LATERAL (
            SELECT priority, due, id FROM pgherald._heads
            WHERE tenant = s.tenant AND queue = q AND state = s.ready AND (priority, due, id) >= (s.priority, s.first_due, s.first_id)
              AND ctid NOT IN (SELECT unnest(heads) FROM served)
            ORDER BY priority, due, id LIMIT 1) next ON true
        WHERE n.ctid = s.tid
        RETURNING n.tenant, n.opens_at, s.taken = 0 AND n.priority <= worst AS got_nothing
    )
    SELECT c.*, m.* INTO started.ids, started.attempts, started.attempts_left, started.unique_ids, stuck, soonest
    FROM (SELECT array_agg(id), array_agg(attempt), array_agg(attempts_left), array_agg(id) FILTER (WHERE unique_key IS NOT NULL)
        FROM claimed) c,
         (SELECT array_agg(tenant) FILTER (WHERE got_nothing AND opens_at = '-infinity'), min(opens_at) FILTER (WHERE isfinite(opens_at))
             FROM moved) m;
END $$;

-- _start_in_turns is _start for a queue that has tenants. Each round shares what is left of n among those who have
-- a job of the best priority. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._start_in_turns(mark pgherald._marks, q text, n int, t timestamptz, lease interval, claimer text,
    under_limit boolean) RETURNS pgherald._batch LANGUAGE plpgsql AS $$
DECLARE
    round      pgherald._rounds;
    batch      pgherald._batch;
    part       pgherald._batch;
    served     record;
    stuck      text[] := '{}'; -- the tenants whose best jobs a transaction has locked
    tids       tid[];
    best       int; -- the tenants' best priority
    plain      int; -- that of the jobs without a tenant
    plain_from bigint := -2147483648; -- those of a better priority are locked
    last_turn  timestamptz;
    plain_goes boolean;
    room       int;
    share      int;
    soonest    timestamptz;
BEGIN
    PERFORM pgherald._open_tenants(q, ARRAY(
        SELECT ctid FROM pgherald._tenants
        WHERE queue = q AND opens_at > (SELECT opened_until FROM pgherald._rounds WHERE queue = q) AND opens_at <= t));
    SELECT * INTO round FROM pgherald._rounds WHERE queue = q;
    LOOP
        room := n - coalesce(cardinality(batch.ids), 0);
        EXIT WHEN room = 0;
        plain := pgherald._best_ready(mark, q, plain_from);
        SELECT array_agg(tid ORDER BY turn), min(priority), max(turn) INTO tids, best, last_turn FROM (
            SELECT *, first_value(priority) OVER (ROWS UNBOUNDED PRECEDING) AS first FROM (
                SELECT ctid AS tid, priority, turn FROM pgherald._tenants
                WHERE queue = q AND opens_at = '-infinity' AND (priority, turn) >= (round.first_priority, round.first_turn)
                  AND tenant NOT IN (SELECT unnest(stuck))
                ORDER BY priority, turn LIMIT room) open) ranked
        WHERE priority = first;
        EXIT WHEN best IS NULL AND plain IS NULL;

        IF best IS NULL OR plain < best THEN
            part := pgherald._start(mark, q, room, coalesce(best, 2147483648), t, lease, claimer, under_limit);
            batch := pgherald._together(batch, part);
            round.plain_turn := clock_timestamp();
            plain_from := coalesce(best, 2147483648);
            CONTINUE;
        END IF;
        plain_goes := coalesce(plain = best, false) AND (cardinality(tids) < room OR round.plain_turn < last_turn);
        share := room / (cardinality(tids) + plain_goes::int);
        IF cardinality(tids) = room THEN
            -- Not all can have a turn. In a large claim a turn is a few jobs, which share its cost.
            share := least(8, greatest(1, n / 64), greatest(1, room / 4));
        END IF;
        tids := tids[:room / share - plain_goes::int];
        IF plain_goes THEN
            part := pgherald._start(mark, q, share, best::bigint + 1, t, lease, claimer, under_limit);
            batch := pgherald._together(batch, part);
            round.plain_turn := clock_timestamp();
            plain_from := CASE WHEN cardinality(part.ids) = share THEN plain_from ELSE best::bigint + 1 END;
        END IF;
        served := pgherald._serve(q, tids, share, best, t, lease, claimer, under_limit);
        batch := pgherald._together(batch, served.started);
        stuck := stuck || served.stuck;
        soonest := least(soonest, served.soonest);
    END LOOP;

    -- What is locked holds up no job of a later priority.
    FOR i IN 1..cardinality(stuck) LOOP
        room := n - coalesce(cardinality(batch.ids), 0);
        EXIT WHEN room = 0;
        tids := ARRAY(SELECT ctid FROM pgherald._tenants WHERE tenant = stuck[i] AND queue = q);
        served := pgherald._serve(q, tids, room, 2147483647, t, lease, claimer, under_limit);
        batch := pgherald._together(batch, served.started);
        soonest := least(soonest, served.soonest);
    END LOOP;

    UPDATE pgherald._rounds SET plain_turn = round.plain_turn, opened_until = t, (first_priority, first_turn) = (
        (SELECT priority, turn FROM pgherald._tenants
         WHERE queue = q AND opens_at = '-infinity' AND (priority, turn) >= (round.first_priority, round.first_turn)
         ORDER BY priority, turn LIMIT 1)
        UNION ALL SELECT 2147483647, 'infinity' ORDER BY 1, 2 LIMIT 1)
    WHERE queue = q;
    IF soonest < t + interval '2 seconds' THEN
        PERFORM pgherald._ring('pgherald_scheduler');
    END IF;
    RETURN batch;
END $$;

-- limit_tenants replaces the limits of each tenant of the queue, or of the one named, which then has only its own.
-- With neither max_running nor rate it removes them.
CREATE OR REPLACE FUNCTION pgherald.limit_tenants(queue text, max_running int DEFAULT NULL, rate int DEFAULT NULL,
    per interval DEFAULT '1s',
    tenant text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    per := pgherald._check_limits(queue, max_running, rate, per);
    PERFORM pgherald._check_text('tenant', tenant, 255) WHERE tenant IS NOT NULL;
    PERFORM pg_current_xact_id(); -- before the clock is read: see marks.sql
    IF max_running IS NULL AND rate IS NULL THEN
        DELETE FROM pgherald._tenant_limits l WHERE l.queue = limit_tenants.queue AND l.tenant = coalesce(limit_tenants.tenant, '');
    ELSE
        INSERT INTO pgherald._tenant_limits VALUES (queue, coalesce(tenant, ''), max_running, rate, per)
        ON CONFLICT ON CONSTRAINT _tenant_limits_pkey
        DO UPDATE SET max_running = excluded.max_running, rate = excluded.rate, per = excluded.per;
    END IF;
    PERFORM pgherald._hint_tenant(queue, '', NULL, NULL), pg_notify('pgherald_jobs_' || queue, '');
END $$;

CREATE OR REPLACE VIEW pgherald.tenant_limits AS SELECT queue, nullif(tenant, '') AS tenant, max_running, rate, per
FROM pgherald._tenant_limits;

CALL pgherald._publish('limit_tenants');
