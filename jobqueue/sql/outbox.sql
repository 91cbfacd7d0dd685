-- Whether a relay follows the table or one that it is a partition of, whatever the caller's snapshot.
-- A repeatable read that began before the relay's first start cannot see its row, but a unique index can.
CREATE OR REPLACE FUNCTION pgherald._relay_follows(relay text, relation regclass) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    candidate regclass;
BEGIN
    FOR candidate IN SELECT relation UNION SELECT pg_partition_ancestors(relation) LOOP
        BEGIN
            INSERT INTO pgherald.relays (name, source, mode, destination) VALUES (relay || ' ', candidate, 'poll', '');
            RAISE no_data_found; -- takes the trial row back
        EXCEPTION
            WHEN unique_violation THEN RETURN true;
            WHEN no_data_found THEN NULL;
        END;
    END LOOP;
    RETURN false;
END $$;

-- The trigger of poll mode; its arguments are the relay's name and the payload's column. It names
-- no column in its code and parses nothing, so no row and no ALTER TABLE makes the application's insert fail.
--
-- Whoever may execute it can put it on a table of their own, to forge events or to have row_to_json
-- run their cast with this function's rights. So it touches no row of a table that the relay does not follow.
CREATE OR REPLACE FUNCTION pgherald._relay_capture() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET bytea_output = hex SET extra_float_digits = 1 AS $$
DECLARE
    followed regclass := (SELECT source FROM pgherald.relays WHERE name = TG_ARGV[0]);
BEGIN
    -- A subscription that moves the whole database brings the copies along.
    IF current_setting('session_replication_role') = 'replica' THEN
        IF EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'pgherald._relay_pending'::regclass) THEN
            RETURN NULL;
        END IF;
    END IF;
    IF followed IS DISTINCT FROM TG_RELID THEN
        IF NOT EXISTS (SELECT FROM pg_partition_ancestors(TG_RELID) WHERE relid = followed) THEN
            IF TG_NARGS = 0 OR NOT pgherald._relay_follows(TG_ARGV[0], TG_RELID) THEN
                RAISE WARNING 'trigger % does nothing: no relay named % follows %', TG_NAME, TG_ARGV[0], TG_RELID::regclass;
                RETURN NULL;
            END IF;
        END IF;
    END IF;
    INSERT INTO pgherald._relay_pending (relay, payload_output, data)
    VALUES (TG_ARGV[0],
            (SELECT t.typoutput::text FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
             WHERE a.attrelid = TG_RELID AND a.attname = TG_ARGV[1]::name),
            row_to_json(NEW)::text);
    PERFORM pg_notify(TG_NAME, '');
    RETURN NULL;
END $$;

REVOKE ALL ON FUNCTION pgherald._relay_follows, pgherald._relay_capture FROM PUBLIC;

-- The triggers that recognise a row which an UPDATE moves to another partition; the arguments are the
-- relay's name, the id's column and the mode. For such a row, and no other, Postgres fires BEFORE UPDATE,
-- then BEFORE DELETE on the same version, then BEFORE INSERT. A setting carries the state from one to the
-- next. In the end the WAL gets a message with the id, or the state 'arrived' keeps _relay_capture from firing.
-- Should another trigger interfere, the ids differ and the row is relayed. It runs with the writer's rights.
CREATE OR REPLACE FUNCTION pgherald._relay_moves() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    setting CONSTANT text := 'pgherald.move_' || TG_ARGV[0];
    state   text := current_setting(setting, true);
    version text;
    id      text;
BEGIN
    IF TG_OP <> 'INSERT' THEN
        version := format('updating %s %s ', TG_RELID, OLD.ctid);
    END IF;
    IF TG_OP = 'DELETE' THEN
        PERFORM set_config(setting, CASE WHEN starts_with(state, version) THEN 'moving ' || substr(state, length(version) + 1) ELSE '' END, true);
        RETURN OLD;
    END IF;
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = TG_RELID AND attname = TG_ARGV[1]::name) THEN
        EXECUTE format('SELECT concat(($1).%I)', TG_ARGV[1]) INTO id USING NEW;
    END IF;
    IF TG_OP = 'UPDATE' THEN
        state := version || id;
    ELSIF state = 'moving ' || id THEN
        state := 'arrived';
        IF TG_ARGV[2] = 'wal' THEN
            PERFORM pg_logical_emit_message(true, 'pgherald_relay_' || TG_ARGV[0], convert_to(id, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END));
        END IF;
    ELSE
        state := '';
    END IF;
    PERFORM set_config(setting, coalesce(state, ''), true);
    RETURN NEW;
END $$;
