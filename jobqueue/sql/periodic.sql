-- Cron is parsed here, not in the scheduler, so that a caller in any language
-- learns of a bad expression from the statement that gives it.

CREATE OR REPLACE FUNCTION pgherald._cron_field(field text, label text, low int, high int, names text[] DEFAULT '{}')
RETURNS int[] LANGUAGE plpgsql AS $$
DECLARE
    item    text;
    part    text[];
    first   int;
    last    int;
    allowed int[] := '{}';
BEGIN
    FOREACH item IN ARRAY string_to_array(field, ',') LOOP
        part := regexp_match(item, '^(?:([*])|([0-9]{1,2}|[a-z]{3})(?:-([0-9]{1,2}|[a-z]{3}))?)(?:/([1-9][0-9]?))?$');
        first := CASE WHEN part[1] = '*' THEN low WHEN part[2] ~ '^[0-9]' THEN part[2]::int
                      ELSE array_position(names, part[2]) + low - 1 END;
        last := CASE WHEN part[3] ~ '^[0-9]' THEN part[3]::int
                     WHEN part[3] = 'sun' AND label = 'day of week' AND first > 0 THEN 7
                     WHEN part[3] IS NOT NULL THEN array_position(names, part[3]) + low - 1
                     WHEN part[1] = '*' OR part[4] IS NOT NULL THEN high ELSE first END;
        IF (low <= first AND first <= last AND last <= high) IS NOT TRUE THEN
            PERFORM pgherald._reject('the ' || label || ' in cron', format('*, or values and ranges from %s to %s', low, high), quote_literal(item));
        END IF;
        allowed := allowed || ARRAY(SELECT generate_series(first, last, coalesce(part[4]::int, 1)));
    END LOOP;
    RETURN allowed;
END $$;

-- _every_next returns the first multiple of the period after `after`, counted from the zone's midnight before 1 January 2001.
-- Days and months are those of the zone's calendar; a period without them is elapsed time.
CREATE OR REPLACE FUNCTION pgherald._every_next(period interval, zone text, after timestamptz) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    origin CONSTANT timestamp := '2001-01-01';
    months CONSTANT interval := date_trunc('month', period);
    days   CONSTANT interval := date_trunc('day', period) - months;
    count  bigint;
BEGIN
    IF period NOT BETWEEN interval '1 second' AND interval '366 days' OR least(months, days, period - months - days) < interval '0' THEN
        PERFORM pgherald._reject('the period in cron', 'between 1 second and 366 days, with no negative part', period::text);
    ELSIF months + days = interval '0' THEN
        RETURN date_bin(period, after, origin AT TIME ZONE zone) + period;
    END IF;
    -- The estimate takes every month for 31 days, so it is never too late.
    count := extract(epoch FROM after - (origin AT TIME ZONE zone)) / (extract(epoch FROM period) + extract(epoch FROM months) / 30) - 2;
    WHILE (origin + count * period) AT TIME ZONE zone <= after LOOP
        count := count + 1;
    END LOOP;
    RETURN (origin + count * period) AT TIME ZONE zone;
END $$;

-- _cron_next returns the first time after `after` that the expression names.
CREATE OR REPLACE FUNCTION pgherald._cron_next(cron text, zone text, after timestamptz) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    spec     text := lower(btrim(cron, E' \t\r\n'));
    day      date;
    period   interval;
    field    text[];
    minutes  int[];
    hours    int[];
    days     int[];
    months   int[];
    weekdays int[];
    upcoming timestamptz;
BEGIN
    -- These zones have summer time, but AT TIME ZONE prefers the abbreviations of the same name, which do not.
    zone := CASE upper(zone) WHEN 'CET' THEN 'Europe/Brussels' WHEN 'MET' THEN 'Europe/Brussels'
        WHEN 'EET' THEN 'Europe/Athens' WHEN 'WET' THEN 'Europe/Lisbon' ELSE zone END;
    day := (after AT TIME ZONE zone)::date;
    IF spec LIKE '@every %' THEN
        BEGIN
            period := substr(spec, 8);
        EXCEPTION WHEN data_exception THEN
            PERFORM pgherald._reject('the period in cron', 'an interval', quote_literal(substr(spec, 8)));
        END;
        RETURN pgherald._every_next(period, zone, after);
    END IF;
    field := regexp_split_to_array(CASE spec
        WHEN '@hourly' THEN '0 * * * *' WHEN '@daily' THEN '0 0 * * *' WHEN '@weekly' THEN '0 0 * * 0'
        WHEN '@monthly' THEN '0 0 1 * *' WHEN '@yearly' THEN '0 0 1 1 *' ELSE spec END, '[[:space:]]+');
    IF cardinality(field) <> 5 THEN
        PERFORM pgherald._reject('cron', 'five fields, @hourly, @daily, @weekly, @monthly, @yearly or @every INTERVAL', quote_literal(cron));
    END IF;
    minutes := pgherald._cron_field(field[1], 'minute', 0, 59);
    hours := pgherald._cron_field(field[2], 'hour', 0, 23);
    days := pgherald._cron_field(field[3], 'day of month', 1, 31);
    months := pgherald._cron_field(field[4], 'month', 1, 12, '{jan,feb,mar,apr,may,jun,jul,aug,sep,oct,nov,dec}');
    weekdays := pgherald._cron_field(field[5], 'day of week', 0, 7, '{sun,mon,tue,wed,thu,fri,sat}');
    weekdays := array_replace(weekdays, 7, 0);

    FOR i IN 0..366 * 8 LOOP -- the longest wait for a 29 February
        IF extract(month FROM day)::int = ANY (months) AND (CASE WHEN field[3] = '*' OR field[5] = '*'
            THEN extract(day FROM day)::int = ANY (days) AND extract(dow FROM day)::int = ANY (weekdays)
            ELSE extract(day FROM day)::int = ANY (days) OR extract(dow FROM day)::int = ANY (weekdays) END)
        THEN
            IF hours @> ARRAY(SELECT generate_series(0, 23)) THEN
                -- What runs every hour follows elapsed time, so it also runs in an hour that the clocks repeat.
                SELECT m INTO upcoming
                FROM generate_series(greatest(date_trunc('minute', after), (day::timestamp AT TIME ZONE zone) - interval '2 hours'),
                                     (day + 1)::timestamp AT TIME ZONE zone, '1 minute') m
                WHERE m > after AND (m AT TIME ZONE zone)::date = day AND extract(minute FROM m AT TIME ZONE zone)::int = ANY (minutes)
                ORDER BY m LIMIT 1;
            ELSE
                SELECT min(at) INTO upcoming
                FROM unnest(hours) h, unnest(minutes) m, timezone(zone, day + make_time(h, m, 0)) at WHERE at > after;
            END IF;
            IF upcoming IS NOT NULL THEN
                RETURN upcoming;
            END IF;
        END IF;
        day := day + 1;
    END LOOP;
    PERFORM pgherald._reject('cron', 'a date that occurs', quote_literal(cron));
END $$;

-- Postgres reads any unknown name with a number in it as a POSIX rule, whose offset counts westwards.
-- That is right for an offset of zero, and meant by whoever spells out the rule's dates.
CREATE OR REPLACE FUNCTION pgherald._check_zone(zone text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF zone ~ '[0-9]' AND zone !~* '^(utc|gmt)?[+-]?[0:]+$|,[jm]?[0-9].*,' THEN
        PERFORM pgherald._reject('time_zone', 'a name such as Europe/Berlin (Postgres reads a number as hours west of Greenwich)', quote_literal(left(zone, 80)))
        WHERE NOT EXISTS (SELECT FROM pg_timezone_names WHERE lower(name) = lower(zone));
    END IF;
END $$;

-- schedule creates or replaces a periodic job, and returns its next time. That time is
-- kept unless cron or time_zone change, so every process may call this as it starts.
CREATE OR REPLACE FUNCTION pgherald.schedule(
    name text, cron text, queue text, kind text, args jsonb DEFAULT '{}', key text DEFAULT NULL,
    priority int DEFAULT 0, max_attempts int DEFAULT 10, time_zone text DEFAULT 'UTC',
    tenant text DEFAULT NULL, meta jsonb DEFAULT NULL, if_failed text DEFAULT 'wait')
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    t    timestamptz := clock_timestamp();
    upcoming timestamptz;
BEGIN
    time_zone := coalesce(time_zone, 'UTC');
    meta := nullif(meta, 'null');
    PERFORM pgherald._check_text('name', name, 255), pgherald._check_text('cron', cron, 1024),
            pgherald._check_job(queue, kind, args, key, t, max_attempts), pgherald._check_zone(time_zone),
            pgherald._check_labels(tenant, meta), pgherald._check_if_failed(if_failed); -- a periodic job has no predecessor to fail
    INSERT INTO pgherald._schedules AS s
    VALUES (name, cron, time_zone, queue, kind, coalesce(args, '{}'), key, coalesce(priority, 0), coalesce(max_attempts, 10),
            pgherald._cron_next(cron, time_zone, t), NULL, tenant, meta)
    ON CONFLICT ON CONSTRAINT _schedules_pkey DO UPDATE
    SET cron = excluded.cron, time_zone = excluded.time_zone, queue = excluded.queue, kind = excluded.kind, args = excluded.args,
        key = excluded.key, priority = excluded.priority, max_attempts = excluded.max_attempts, error = NULL,
        tenant = excluded.tenant, meta = excluded.meta,
        next_at = CASE WHEN (s.cron, s.time_zone) = (excluded.cron, excluded.time_zone) THEN s.next_at ELSE excluded.next_at END
    RETURNING s.next_at INTO upcoming;
    PERFORM pg_notify('pgherald_scheduler', '');
    RETURN upcoming;
END $$;

CREATE OR REPLACE FUNCTION pgherald.unschedule(name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgherald._schedules s WHERE s.name = unschedule.name;
    RETURN FOUND;
END $$;

CREATE OR REPLACE VIEW pgherald.schedules AS
SELECT name, cron, time_zone, queue, kind, args, key, priority, max_attempts, next_at, error, tenant, meta FROM pgherald._schedules;

-- _fire_schedules fires a batch, and returns whether more may be due. The job and the next
-- time commit together, so a time fires once. Missed times fire as one.
CREATE OR REPLACE FUNCTION pgherald._fire_schedules(t timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    batch    CONSTANT int := 1000;
    tids     tid[] := ARRAY(SELECT ctid FROM pgherald._schedules WHERE next_at <= t ORDER BY next_at LIMIT batch FOR UPDATE SKIP LOCKED);
    alike    record;
    upcoming timestamptz;
BEGIN
    FOR alike IN
        SELECT cron, time_zone, array_agg(ctid) AS tids FROM pgherald._schedules WHERE ctid = ANY (tids) GROUP BY cron, time_zone
        ORDER BY min(next_at)
    LOOP
        BEGIN
            upcoming := pgherald._cron_next(alike.cron, alike.time_zone, t);
        EXCEPTION WHEN data_exception THEN
            -- This session may not know the zone. The time that is owed fires once it does.
            UPDATE pgherald._schedules SET error = SQLERRM, next_at = t + interval '10 seconds' WHERE ctid = ANY (alike.tids);
            CONTINUE;
        END;
        PERFORM pgherald.enqueue(queue, kind, args, key, priority, next_at, max_attempts, tenant => tenant, meta => meta)
        FROM pgherald._schedules WHERE ctid = ANY (alike.tids) ORDER BY next_at, name;
        UPDATE pgherald._schedules SET next_at = upcoming, error = NULL WHERE ctid = ANY (alike.tids);
    END LOOP;
    RETURN cardinality(tids) = batch;
END $$;

CALL pgherald._publish('schedule', 'unschedule');
