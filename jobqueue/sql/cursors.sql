-- Cursors. After a restore, or a failover to a standby that was behind, positions are given again, so a
-- position alone does not say which messages its holder has had. A cursor adds the epoch in which it was made.
--
-- The sequencer begins an epoch whenever the history may have forked, and marks each message with it.
-- A cursor lies in the present history if its epoch is known here and the message at its position is of that
-- epoch or an earlier one: that message was then written before any fork, and so were all before it.
--
-- A cursor's text is EPOCH.KEY-POSITION, with one .KEY-POSITION for each channel. The key is the start of the
-- name's SHA-256, which keeps the text short and fit for a URL. internal/published reads and writes it too.
--
-- Any role may NOTIFY any channel, so subscribers believe only the process id of the leading scheduler, whose
-- connection sends nothing else. They also listen on pgherald_epoch, which tells them to ask again.
-- The scheduler sends the payloads of pgherald.notify too. So they believe nothing on a channel that has had
-- one that looks published; see _mark_mixed.

-- _enter_epoch returns the epoch that the sequencer writes in. The caller holds the channels' lock.
CREATE OR REPLACE FUNCTION pgherald._enter_epoch() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    here    text := extract(epoch FROM pg_postmaster_start_time()) || ' '
        || (SELECT oid FROM pg_database WHERE datname = current_database());
    -- A stand-in's backend is pooled, so other clients' notifications have its process id too.
    leader  int := CASE current_setting('pgherald.leader', true) WHEN 'on' THEN pg_backend_pid() END;
    newest  record;
    present bigint;
BEGIN
    SELECT epoch, sequencer, place = here AND writer = xmin AS goes_on INTO newest FROM pgherald._epochs ORDER BY epoch DESC LIMIT 1;
    present := newest.epoch;
    IF newest.goes_on IS NOT TRUE THEN
        -- The random step keeps two forks apart even if their clocks are behind.
        present := greatest(extract(epoch FROM clock_timestamp()) * 1e6, present + 1 + (random() * 1e6)::bigint);
        INSERT INTO pgherald._epochs VALUES (present, here, pg_current_xact_id()::xid, leader);
    ELSIF leader <> coalesce(newest.sequencer, 0) THEN
        UPDATE pgherald._epochs SET writer = pg_current_xact_id()::xid, sequencer = leader WHERE epoch = present;
    ELSE
        RETURN present;
    END IF;
    PERFORM pg_notify('pgherald_epoch', '');
    RETURN present;
END $$;

-- _mark_mixed comes before a notification of pgherald.notify that starts with a number and a space. The channels
-- that have never been published to share one mark, which costs each a read of its first message.
CREATE OR REPLACE FUNCTION pgherald._mark_mixed(name text, present bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgherald._channels WHERE channel = name COLLATE "C") THEN
        UPDATE pgherald._channels SET mixed = true WHERE channel = name COLLATE "C" AND NOT mixed;
    ELSE
        UPDATE pgherald._epochs SET mixed = true, writer = pg_current_xact_id()::xid WHERE epoch = present AND NOT mixed;
    END IF;
    IF FOUND THEN
        PERFORM pg_notify('pgherald_epoch', '');
    END IF;
END $$;

-- The functions below run with their caller's rights, so that the grants of history and last_position stay the only
-- ones that decide who may read. These views give them the rest.
CREATE OR REPLACE VIEW pgherald._readable_channels WITH (security_barrier) AS
    SELECT channel, last_pos, pruned_pos, pruned_epoch, mixed FROM pgherald._channels
    WHERE has_function_privilege('pgherald.history(text, bigint, int)', 'EXECUTE');

CREATE OR REPLACE VIEW pgherald._readable_positions WITH (security_barrier) AS
    SELECT channel, pos, epoch FROM pgherald._published
    WHERE has_function_privilege('pgherald.history(text, bigint, int)', 'EXECUTE');

CREATE OR REPLACE FUNCTION pgherald._cursor_key(channel text) RETURNS text LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(channel, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)), 'hex'), 16);

-- STABLE, so that it has the snapshot of the caller's query.
CREATE OR REPLACE FUNCTION pgherald.cursor(channels text[]) RETURNS text LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (cardinality(channels) BETWEEN 1 AND 100) IS NOT TRUE THEN
        PERFORM pgherald._reject('channels', '1 to 100 names', cardinality(channels)::text);
    END IF;
    RETURN (SELECT coalesce(max(epoch), 0) FROM pgherald._epochs) || (
        SELECT string_agg('.' || pgherald._cursor_key(name) || '-' || pgherald.last_position(name), '' ORDER BY name)
        FROM (SELECT DISTINCT unnest(channels) COLLATE "C") names(name));
END $$;

-- _read_pages checks the place of several readers, and reads on from each, in one snapshot. A reader has a channel, an
-- epoch or NULL, and a position: -1 is the channel's end, and -2 is before the oldest message that is kept.
--
-- Each reader gets a row without pos, and then its messages: up to most_rows, and no more once it has page_bytes
-- or all together have 4 MiB. With a fault, 'pruned' or 'rewound', it gets none.
CREATE OR REPLACE FUNCTION pgherald._read_pages(channels text[], epochs bigint[], afters bigint[], most_rows int, page_bytes int)
RETURNS TABLE (reader int, epoch bigint, sequencer int, fault text, after bigint, pruned bigint, last bigint,
               pos bigint, payload text, published_at timestamptz)
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    room       int := 4194304;
    page_end   int; -- the room that is left when this page is full
    leader     int;
    new_mixed  boolean; -- the mark of the channels that have no row
    is_mixed   boolean;
    wanted     text COLLATE "C";
    written_in bigint; -- the epoch of the message at the reader's position
BEGIN
    IF NOT has_function_privilege('pgherald.history(text, bigint, int)', 'EXECUTE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for function history';
    END IF;
    SELECT e.epoch, e.sequencer, e.mixed INTO epoch, leader, new_mixed FROM pgherald._epochs e ORDER BY e.epoch DESC LIMIT 1;
    epoch := coalesce(epoch, 0);
    -- The process id of a leader that has gone may be anybody's by now.
    IF NOT EXISTS (SELECT FROM pg_locks l WHERE (l.locktype, l.classid, l.objid, l.pid) = ('advisory', 1885825124, 2, leader)
                   AND l.mode = 'ExclusiveLock' AND l.granted) THEN
        leader := 0;
    END IF;

    FOR i IN 1 .. cardinality(channels) LOOP
        reader := i;
        wanted := channels[i];
        SELECT c.last_pos, c.pruned_pos, c.pruned_epoch, c.mixed INTO last, pruned, written_in, is_mixed
        FROM pgherald._readable_channels c WHERE c.channel = wanted;
        sequencer := CASE WHEN coalesce(is_mixed, new_mixed) THEN 0 ELSE leader END;
        last := coalesce(last, 0);
        pruned := coalesce(pruned, 0);
        after := CASE afters[i] WHEN -1 THEN last WHEN -2 THEN pruned ELSE afters[i] END;
        -- Rows that were deleted by hand count as pruned.
        IF after >= pruned AND after < last
            AND NOT EXISTS (SELECT FROM pgherald._readable_positions p WHERE p.channel = wanted AND p.pos = after + 1)
        THEN
            pruned := coalesce((SELECT h.pos - 1 FROM pgherald.history(wanted, after, 1) h), last);
            after := CASE afters[i] WHEN -2 THEN pruned ELSE after END;
        END IF;
        IF after > pruned THEN
            written_in := (SELECT p.epoch FROM pgherald._readable_positions p WHERE p.channel = wanted AND p.pos = after);
        END IF;
        fault := CASE
            WHEN epochs[i] NOT IN (0, epoch) AND NOT EXISTS (SELECT FROM pgherald._epochs e WHERE e.epoch = epochs[i]) THEN 'rewound'
            WHEN after < pruned THEN 'pruned'
            WHEN after > last OR written_in > epochs[i] THEN 'rewound'
        END;
        pos := NULL;
        payload := NULL;
        published_at := NULL;
        RETURN NEXT;

        page_end := greatest(room - page_bytes, 0);
        CONTINUE WHEN fault IS NOT NULL OR after = last OR room <= page_end;
        FOR pos, payload, published_at IN
            SELECT h.pos, h.payload, h.published_at FROM pgherald.history(wanted, after, most_rows) WITH ORDINALITY h
            WHERE h.pos = after + h.ordinality
        LOOP
            RETURN NEXT;
            room := room - octet_length(payload);
            EXIT WHEN room <= page_end;
        END LOOP;
    END LOOP;
END $$;

-- _read_page is _read_pages for one reader, who has a cursor or else a position. It raises the faults.
-- The stem followed by a position is a cursor.
CREATE OR REPLACE FUNCTION pgherald._read_page(channel text, cursor text, start bigint, n int DEFAULT 1000)
RETURNS TABLE (stem text, sequencer int, after bigint, last bigint, pos bigint, payload text, published_at timestamptz)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unused  boolean := pgherald._check_text('channel', channel, 63);
    key     text := '.' || pgherald._cursor_key(channel) || '-';
    made_in bigint;
    epoch   bigint;
    fault   text;
    pruned  bigint;
BEGIN
    IF cursor IS NOT NULL THEN
        IF cursor !~ '^[0-9]{1,18}([.][0-9a-f]{16}-[0-9]{1,18})+$' OR strpos(cursor, key) = 0 THEN
            PERFORM pgherald._reject('cursor', format('one that was given for channel %L', channel), quote_literal(left(cursor, 80)));
        END IF;
        made_in := split_part(cursor, '.', 1);
        start := split_part(split_part(cursor, key, 2), '.', 1);
    END IF;
    FOR epoch, sequencer, fault, after, pruned, last, pos, payload, published_at IN
        SELECT p.epoch, p.sequencer, p.fault, p.after, p.pruned, p.last, p.pos, p.payload, p.published_at
        FROM pgherald._read_pages(ARRAY[channel], ARRAY[made_in], ARRAY[start], n, 4194304) p
    LOOP
        IF fault = 'pruned' THEN
            RAISE SQLSTATE 'PH003' USING
                MESSAGE = format('positions %s to %s of channel %L have been pruned', after + 1, pruned, channel),
                HINT = 'Read the state that the messages announce again, and go on from a new cursor. The retention is keep_published.';
        ELSIF fault = 'rewound' THEN
            RAISE SQLSTATE 'PH004' USING
                MESSAGE = CASE WHEN after > last THEN format('channel %L is at %s, not %s', channel, last, after)
                               ELSE format('position %s of channel %L belongs to another history', after, channel) END,
                DETAIL = 'The database was restored, or failed over to a standby that was behind; or it is another database.',
                HINT = 'Read the state that the messages announce again, and go on from a new cursor.';
        END IF;
        stem := epoch || key;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgherald.history_after(channel text, after text, n int DEFAULT 1000)
RETURNS TABLE (pos bigint, payload text, published_at timestamptz, cursor text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF after IS NULL THEN
        PERFORM pgherald._reject('after', 'a cursor', after);
    ELSIF (n BETWEEN 1 AND 100000) IS NOT TRUE THEN
        PERFORM pgherald._reject('n', 'between 1 and 100000', n::text);
    END IF;
    RETURN QUERY SELECT p.pos, p.payload, p.published_at, p.stem || p.pos
        FROM pgherald._read_page(channel, history_after.after, NULL, n) p WHERE p.pos IS NOT NULL;
END $$;

GRANT SELECT ON pgherald._epochs, pgherald._readable_channels, pgherald._readable_positions TO PUBLIC;
-- In case the owner's default privileges withhold it.
GRANT EXECUTE ON FUNCTION pgherald.cursor, pgherald.history_after, pgherald._read_page, pgherald._read_pages, pgherald._cursor_key,
    pgherald._check_text, pgherald._reject, pgherald._reject_size TO PUBLIC;
