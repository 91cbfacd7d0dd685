-- The files of this directory hold the schema's functions and views; migrations/ holds its tables.
-- Migrate applies this file first and the others by name, whenever one of them has changed.
--
-- To change a function's parameters or result, drop it in a new migration: Migrate gives its grants
-- to the function that takes its name. A release that changes any file here needs a new migration,
-- if only an empty one, or the previous release would put its own definitions back.
--
-- Names that start with an underscore are private, but processes of the previous release go on
-- calling those that are published.
--
-- Advisory locks, as (class, object):
--   (1885825124, 1)  migration        (1885825124, 3)  gate, see _ring
--   (1885825124, 2)  scheduler leader (1885825124, 4)  presence, see _ring
--   (1885825124, 5)  held by one of the transactions that ring
--   (1885825124, 6)  the right to change _channels and _published
--   (1885825124, 7)  shared by the schedulers that can export metrics
--   (1885825125, hash of a queue)     the queue's lock: the right to start its jobs, give its keys a head and end its waits
--   (1885825126, hash of a queue)     shared by those who change that queue's backlog without that right

-- _publish makes functions entry points. They run as the schema's owner, so that
-- callers need no right to the tables, and only those granted EXECUTE may call.
--
-- A queue's tables go from empty to millions of rows between two ANALYZEs, so no
-- plan may depend on statistics: the settings leave only index scans, which also
-- mark dead entries, and each query is written so that one index alone fits.
-- CREATE OR REPLACE undoes all this: each file ends by publishing its entry points.
CREATE OR REPLACE PROCEDURE pgherald._publish(VARIADIC names text[]) LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY names LOOP
        EXECUTE format('ALTER FUNCTION pgherald.%I SECURITY DEFINER SET search_path = pg_catalog, pg_temp
            SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
            SET plan_cache_mode = force_generic_plan', name);
        EXECUTE format('REVOKE ALL ON FUNCTION pgherald.%I FROM PUBLIC', name);
    END LOOP;
END $$;

-- grant_access lets a role enqueue, work, manage and schedule. It runs with its caller's rights.
CREATE OR REPLACE FUNCTION pgherald.grant_access(role text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    privilege text;
BEGIN
    -- GRANT would only warn.
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'pgherald.migrations'::regclass), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'only the owner of the schema pgherald can grant access to it';
    END IF;
    FOR privilege IN
        SELECT 'USAGE ON SCHEMA pgherald'
        UNION ALL
        SELECT 'EXECUTE ON FUNCTION ' || oid::regprocedure FROM pg_proc
        WHERE pronamespace = 'pgherald'::regnamespace AND prosecdef AND proname <> '_relay_capture'
        UNION ALL
        SELECT 'SELECT ON ' || oid::regclass FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace AND relkind = 'v'
    LOOP
        EXECUTE format('GRANT %s TO %I', privilege, role);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgherald._reject(argument text, rule text, got text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = format('%s must be %s, got %s', argument, rule, coalesce(got, 'NULL'));
END $$;

-- Each transaction sets up the checks below anew, branches and all, so they leave the wording to this.
CREATE OR REPLACE FUNCTION pgherald._reject_size(argument text, rule text, got text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgherald._reject(argument, rule, octet_length(got) || ' bytes');
END $$;

-- 49 bytes fill a channel name, and these characters need no quotes in LISTEN.
CREATE OR REPLACE FUNCTION pgherald._check_queue(queue text) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN octet_length(queue) BETWEEN 1 AND 49 AND ltrim(queue, 'abcdefghijklmnopqrstuvwxyz_0123456789') = '' THEN true
    ELSE pgherald._reject('queue', '1 to 49 characters of a-z, 0-9 and _', quote_literal(left(queue, 80))) END;

CREATE OR REPLACE FUNCTION pgherald._check_text(argument text, value text, most int) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN octet_length(value) BETWEEN 1 AND most THEN true
    ELSE pgherald._reject_size(argument, '1 to ' || most::text || ' bytes long', value) END;

CREATE OR REPLACE FUNCTION pgherald._check_lease(lease interval) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN lease BETWEEN interval '1 millisecond' AND interval '7 days' THEN true
    ELSE pgherald._reject('lease', 'between 1 millisecond and 7 days', lease::text) END;

CREATE OR REPLACE FUNCTION pgherald._check_delay(argument text, delay interval) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN delay BETWEEN interval '0' AND interval '1000 years' THEN true
    ELSE pgherald._reject(argument, 'between 0 and 1000 years', delay::text) END;

CREATE OR REPLACE FUNCTION pgherald._check_json(argument text, value jsonb) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN octet_length(value::text) > 1048576
    THEN pgherald._reject_size(argument, 'at most 1048576 bytes of JSON', value::text) ELSE true END;

CREATE OR REPLACE FUNCTION pgherald._check_job(queue text, kind text, args jsonb, key text, run_at timestamptz, max_attempts int)
RETURNS boolean LANGUAGE sql
RETURN pgherald._check_queue(queue)
    AND pgherald._check_text('kind', kind, 255)
    AND (key IS NULL OR pgherald._check_text('key', key, 1024))
    AND pgherald._check_json('args', args)
    AND CASE
        WHEN NOT isfinite(run_at) THEN pgherald._reject('run_at', 'a finite time', run_at::text)
        WHEN max_attempts NOT BETWEEN 1 AND 10000 THEN pgherald._reject('max_attempts', 'between 1 and 10000', max_attempts::text)
        ELSE true END;

CREATE OR REPLACE FUNCTION pgherald._check_labels(tenant text, meta jsonb) RETURNS boolean LANGUAGE sql
RETURN (tenant IS NULL OR pgherald._check_text('tenant', tenant, 255)) AND CASE
    WHEN jsonb_typeof(meta) <> 'object' THEN pgherald._reject('meta', 'a JSON object', jsonb_typeof(meta))
    WHEN octet_length(meta::text) > 65536 THEN pgherald._reject_size('meta', 'at most 65536 bytes of JSON', meta::text)
    ELSE true END;

CREATE OR REPLACE FUNCTION pgherald._check_if_failed(if_failed text) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN if_failed NOT IN ('wait', 'cancel', 'run')
    THEN pgherald._reject('if_failed', 'wait, cancel or run', quote_literal(left(if_failed, 80))) ELSE true END;

-- NULL means for ever.
CREATE OR REPLACE FUNCTION pgherald._setting(setting text, q text) RETURNS interval LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT value FROM pgherald._settings WHERE name = setting AND queue = q),
        (SELECT value FROM pgherald._settings WHERE name = setting AND queue = ''),
        CASE setting
            WHEN 'dedupe_window' THEN interval '24 hours'
            WHEN 'retry_base' THEN '1 second'
            WHEN 'retry_max' THEN '1 hour'
            WHEN 'keep_completed' THEN '24 hours'
            WHEN 'keep_cancelled' THEN '24 hours'
            WHEN 'keep_published' THEN '24 hours'
            WHEN 'keep_signals' THEN '7 days'
            WHEN 'keep_inbox' THEN '30 days'
        END);
END $$;

-- NOTIFY makes commits take turns, cluster-wide, so under load the scheduler rings
-- for everyone. A transaction stays silent if it gets a share of the gate while a
-- scheduler holds the presence lock. That scheduler keeps looking for work until it
-- has the gate to itself, which is after every silent transaction has ended, and
-- then looks once more. With the gate shut, or no scheduler, everyone rings.
CREATE OR REPLACE FUNCTION pgherald._ring(channel text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF pg_try_advisory_xact_lock_shared(1885825124, 3) THEN
        IF NOT pg_try_advisory_xact_lock_shared(1885825124, 4) THEN
            RETURN false;
        END IF;
    ELSIF NOT pg_try_advisory_xact_lock(1885825124, 5) THEN
        -- Another transaction is ringing too: a reason to open the gate.
        PERFORM pg_notify('pgherald_scheduler', 'crowded');
    END IF;
    PERFORM pg_notify(channel, '');
    RETURN true;
END $$;

-- _announce tells whoever must know that the queue has something due at that time.
-- The scheduler looks every second, so it finds later times by itself.
CREATE OR REPLACE FUNCTION pgherald._announce(queue text, due timestamptz, as_of timestamptz) RETURNS boolean LANGUAGE sql
RETURN CASE
    WHEN due <= as_of THEN pgherald._ring('pgherald_jobs_' || queue)
    WHEN due < as_of + interval '2 seconds' THEN pgherald._ring('pgherald_scheduler')
    ELSE false END;
