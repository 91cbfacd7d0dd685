-- Claims enforce a queue's limits under its lock. The end of an attempt rings for max_running,
-- and the scheduler for the rate.

-- _allowance returns how many jobs may start at t and, if the rate is used up, when it no longer is.
CREATE OR REPLACE FUNCTION pgherald._allowance(limits pgherald._limits, t timestamptz, OUT room int, OUT opens_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    oldest pgherald._starts;
    since  timestamptz;
BEGIN
    room := limits.rate;
    IF room IS NOT NULL THEN
        SELECT * INTO oldest FROM pgherald._starts WHERE queue = limits.queue AND at > t - limits.per ORDER BY at LIMIT 1;
        IF FOUND THEN
            room := greatest(0, room + oldest.count_before - (SELECT count_after FROM pgherald._starts WHERE queue = limits.queue ORDER BY at DESC LIMIT 1));
            opens_at := CASE WHEN room = 0 THEN oldest.at + limits.per END;
        END IF;
    END IF;
    IF limits.max_running IS NOT NULL AND room IS DISTINCT FROM 0 THEN
        since := (pgherald._mark(limits.queue)).first_lease;
        room := least(room, greatest(0, limits.max_running
            - (SELECT count(*) FROM pgherald._heads WHERE queue = limits.queue AND state = 'running' AND due >= since)
            - (SELECT count(*) FROM pgherald._heads WHERE queue = limits.queue AND state = 'revoked')));
    END IF;
END $$;

-- _count_starts needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._count_starts(limits pgherald._limits, t timestamptz, n int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    latest pgherald._starts;
BEGIN
    SELECT * INTO latest FROM pgherald._starts WHERE queue = limits.queue ORDER BY at DESC LIMIT 1;
    INSERT INTO pgherald._starts
    VALUES (greatest(t, latest.at + interval '1 microsecond'), coalesce(latest.count_after, 0), coalesce(latest.count_after, 0) + n, limits.queue);
    limits.max_running := NULL;
    IF (pgherald._allowance(limits, t)).opens_at < t + interval '2 seconds' THEN
        PERFORM pgherald._ring('pgherald_scheduler');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgherald._held_back(q text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgherald._paused WHERE queue = q)
        OR EXISTS (SELECT FROM pgherald._limits l WHERE queue = q AND (pgherald._allowance(l, clock_timestamp())).room = 0);
END $$;

CREATE OR REPLACE FUNCTION pgherald._has_ready(q text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pgherald._count_ready(q, 1) > 0 OR coalesce(pgherald._tenants_open_at(q) <= clock_timestamp(), false);
END $$;

-- _worth_a_claim returns whether a claim might get something from the queue. One snapshot
-- serves it throughout, so a hint that is turning into a head is seen as one or the other.
CREATE OR REPLACE FUNCTION pgherald._worth_a_claim(q text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (pgherald._has_ready(q) OR pgherald._has_hints(pgherald._mark(q), q) OR EXISTS (SELECT FROM pgherald._rechecks WHERE queue = q))
        AND NOT pgherald._held_back(q);
END $$;

-- _check_limits returns the period in seconds, since a day must not depend on the time zone.
CREATE OR REPLACE FUNCTION pgherald._check_limits(queue text, max_running int, rate int, per interval)
RETURNS interval LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_queue(queue);
    IF max_running < 1 THEN
        PERFORM pgherald._reject('max_running', 'at least 1, or NULL', max_running::text);
    ELSIF rate < 1 THEN
        PERFORM pgherald._reject('rate', 'at least 1, or NULL', rate::text);
    ELSIF per NOT BETWEEN interval '1 millisecond' AND interval '366 days' THEN
        PERFORM pgherald._reject('per', 'between 1 millisecond and 366 days', per::text);
    END IF;
    RETURN make_interval(secs => extract(epoch FROM coalesce(per, '1s')));
END $$;

-- limit_queue replaces the queue's limits. With neither max_running nor rate it has none.
CREATE OR REPLACE FUNCTION pgherald.limit_queue(queue text, max_running int DEFAULT NULL, rate int DEFAULT NULL, per interval DEFAULT '1s')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    per := pgherald._check_limits(queue, max_running, rate, per);
    IF max_running IS NULL AND rate IS NULL THEN
        DELETE FROM pgherald._limits l WHERE l.queue = limit_queue.queue;
    ELSE
        INSERT INTO pgherald._limits VALUES (queue, max_running, rate, per) ON CONFLICT ON CONSTRAINT _limits_pkey
        DO UPDATE SET max_running = excluded.max_running, rate = excluded.rate, per = excluded.per;
    END IF;
    PERFORM pg_notify('pgherald_jobs_' || queue, ''), pg_notify('pgherald_scheduler', '');
END $$;

CREATE OR REPLACE VIEW pgherald.limits AS SELECT queue, max_running, rate, per FROM pgherald._limits;

CALL pgherald._publish('limit_queue');
