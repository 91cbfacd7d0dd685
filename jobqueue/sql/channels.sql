-- Channels. A sender only inserts a row, so its commit does not take NOTIFY's cluster-wide lock.
-- The scheduler then calls _sequence, which takes the committed rows, numbers and stores those
-- that are to be kept, and notifies, all in one transaction. Since a position is given after
-- its sender's commit, no reader can pass a message that commits late.

-- The limits of notify are those of pg_notify, so that nothing staged can fail in _sequence.
CREATE OR REPLACE FUNCTION pgherald.notify(channel text, payload text DEFAULT '') RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unused boolean;
BEGIN
    -- One small test first: each transaction sets up every expression that it reaches.
    IF (octet_length(channel) BETWEEN 1 AND 63) IS NOT TRUE OR octet_length(payload) > 7999 THEN
        PERFORM pgherald._check_text('channel', channel, 63);
        PERFORM pgherald._reject_size('payload', 'at most 7999 bytes long', payload);
    END IF;
    INSERT INTO pgherald._staged VALUES (nextval('pgherald._message_ids'), clock_timestamp(), false, channel, coalesce(payload, ''));
    unused := pgherald._ring('pgherald_staged');
END $$;

CREATE OR REPLACE FUNCTION pgherald.publish(channel text, payload text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unused boolean;
BEGIN
    IF (octet_length(channel) BETWEEN 1 AND 63 AND octet_length(payload) <= 1048576) IS NOT TRUE THEN
        PERFORM pgherald._check_text('channel', channel, 63);
        PERFORM pgherald._reject_size('payload', 'at most 1048576 bytes of text', payload);
    END IF;
    INSERT INTO pgherald._staged VALUES (nextval('pgherald._message_ids'), clock_timestamp(), true, channel, payload);
    unused := pgherald._ring('pgherald_staged');
END $$;

CREATE OR REPLACE FUNCTION pgherald.last_position(channel text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    unused boolean := pgherald._check_text('channel', channel, 63);
BEGIN
    RETURN coalesce((SELECT c.last_pos FROM pgherald._channels c WHERE c.channel = last_position.channel COLLATE "C"), 0);
END $$;

-- STABLE, so that the check and the rows come from one snapshot. A NULL position means: from the oldest that is kept.
CREATE OR REPLACE FUNCTION pgherald.history(channel text, after bigint DEFAULT 0, n int DEFAULT 1000)
RETURNS TABLE (pos bigint, payload text, published_at timestamptz) LANGUAGE plpgsql STABLE AS $$
DECLARE
    unused boolean := pgherald._check_text('channel', channel, 63);
    wanted text COLLATE "C" := channel;
    pruned bigint := coalesce((SELECT c.pruned_pos FROM pgherald._channels c WHERE c.channel = wanted), 0);
BEGIN
    IF after < 0 THEN
        PERFORM pgherald._reject('after', '0 or more', after::text);
    ELSIF (n BETWEEN 1 AND 100000) IS NOT TRUE THEN
        PERFORM pgherald._reject('n', 'between 1 and 100000', n::text);
    ELSIF after < pruned THEN
        RAISE SQLSTATE 'PH003' USING
            MESSAGE = format('positions %s to %s of channel %L have been pruned', after + 1, pruned, channel),
            HINT = 'Read the state that the messages announce again, and go on from last_position. The setting keep_published is the retention.';
    END IF;
    RETURN QUERY SELECT p.pos, p.payload, p.published_at FROM pgherald._published p
        WHERE p.channel = wanted AND p.pos > coalesce(after, pruned) ORDER BY p.pos LIMIT n;
END $$;

-- first_position is NULL if nothing is kept.
CREATE OR REPLACE FUNCTION pgherald.list_channels(after text DEFAULT '', n int DEFAULT 1000)
RETURNS TABLE (channel text, first_position bigint, last_position bigint, published_at timestamptz) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (n BETWEEN 1 AND 100000) IS NOT TRUE THEN
        PERFORM pgherald._reject('n', 'between 1 and 100000', n::text);
    END IF;
    RETURN QUERY SELECT c.channel, nullif(c.pruned_pos, c.last_pos) + 1, c.last_pos, c.published_at
        FROM pgherald._channels c WHERE c.channel > coalesce(after, '') COLLATE "C" ORDER BY c.channel LIMIT n;
END $$;

CREATE OR REPLACE FUNCTION pgherald.channel_stats(OUT staged bigint, OUT oldest_staged interval, OUT delivered bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT count(*), greatest(clock_timestamp() - min(s.staged_at), '0') INTO staged, oldest_staged FROM pgherald._staged s WHERE s.id > 0;
    delivered := coalesce(pg_sequence_last_value('pgherald._delivered'), 0);
END $$;

-- _overtakers returns the first messages of the channels that wait behind a large backlog. The first
-- names find those behind a few busy channels, and the newest rows those behind very many channels.
CREATE OR REPLACE FUNCTION pgherald._overtakers(most_rows int, most_bytes int) RETURNS tid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY(
        WITH RECURSIVE named(channel) AS (
            (SELECT channel FROM pgherald._staged WHERE channel > '' ORDER BY channel LIMIT 1)
            UNION ALL
            SELECT (SELECT s.channel FROM pgherald._staged s WHERE s.channel > n.channel ORDER BY s.channel LIMIT 1)
            FROM named n WHERE n.channel IS NOT NULL)
        (SELECT channel FROM named WHERE channel IS NOT NULL LIMIT 200)
        UNION
        (SELECT channel FROM pgherald._staged ORDER BY id DESC LIMIT 200));
    share int := most_rows / greatest(cardinality(names), 1);
BEGIN
    -- Any start of the order (turn, size, id) holds a start of each channel.
    RETURN ARRAY(
        SELECT place FROM (
            SELECT m.place, sum(m.size) OVER (ORDER BY m.turn, m.size, m.id ROWS UNBOUNDED PRECEDING) AS bytes
            FROM unnest(names) name, LATERAL (
                SELECT place, id, size, row_number() OVER (ORDER BY id) AS turn FROM (
                    -- The range, unlike an equality, leaves the primary key no use for this order.
                    SELECT s.ctid AS place, s.id, octet_length(s.payload) AS size FROM pgherald._staged s
                    WHERE s.channel BETWEEN name AND name ORDER BY s.channel, s.id LIMIT share) firsts) m) sized
        WHERE bytes <= most_bytes);
END $$;

-- _sequence delivers one batch, and returns its size and whether more is staged.
--
-- Messages go in the order of their ids. If A committed before B was sent, A has the smaller id
-- and every snapshot that has B has A. So it is enough to take a start of each channel.
CREATE OR REPLACE FUNCTION pgherald._sequence(OUT delivered int, OUT more boolean) LANGUAGE plpgsql AS $$
DECLARE
    most_rows  CONSTANT int := 2000;
    most_bytes CONSTANT int := 4194304;
    backlog    CONSTANT int := 5; -- batches, beyond which other channels overtake
    places     tid[]; -- staged rows are never updated, so they stay where they are
    message    record;
    present    bigint; -- epoch
BEGIN
    PERFORM pg_advisory_xact_lock(1885825124, 6);
    -- An epoch or a position that subscribers have seen must survive a crash.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    present := pgherald._enter_epoch();
    SELECT array_agg(ctid) FILTER (WHERE bytes <= most_bytes), count(*) = most_rows OR max(bytes) > most_bytes INTO places, more
    FROM (SELECT ctid, sum(octet_length(payload)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS bytes
          FROM pgherald._staged ORDER BY id LIMIT most_rows) oldest;
    IF places IS NULL THEN
        delivered := 0;
        more := false;
        RETURN;
    END IF;
    IF more THEN
        IF (SELECT count(*) > backlog * most_rows OR sum(size) > backlog * most_bytes
            FROM (SELECT octet_length(payload) AS size FROM pgherald._staged ORDER BY id LIMIT backlog * most_rows + 1) oldest) THEN
            places := ARRAY(SELECT unnest(places) UNION SELECT unnest(pgherald._overtakers(most_rows, most_bytes)));
        END IF;
    END IF;

    FOR message IN
        WITH taken AS (
            DELETE FROM pgherald._staged WHERE ctid = ANY (places) RETURNING id, keep, channel, payload
        ), advanced AS (
            INSERT INTO pgherald._channels AS c (channel, last_pos, published_at)
            SELECT channel, count(*), clock_timestamp() FROM taken WHERE keep GROUP BY channel
            ON CONFLICT (channel) DO UPDATE SET last_pos = c.last_pos + excluded.last_pos, published_at = excluded.published_at
            RETURNING channel, last_pos, published_at
        ), numbered AS (
            -- A window in place of a join, whose plan would rest on estimates. Each channel's own row sorts first.
            SELECT id, channel, payload, first_value(published_at) OVER backwards AS published_at,
                   first_value(last_pos) OVER backwards + 2 - row_number() OVER backwards AS pos
            FROM (SELECT id, channel, payload, NULL AS last_pos, NULL AS published_at FROM taken WHERE keep
                  UNION ALL SELECT NULL, channel, NULL, last_pos, published_at FROM advanced) kept
            WINDOW backwards AS (PARTITION BY channel ORDER BY id DESC NULLS FIRST ROWS UNBOUNDED PRECEDING)
        ), stored AS (
            INSERT INTO pgherald._published SELECT pos, published_at, channel, payload, present FROM numbered WHERE id IS NOT NULL ORDER BY id
        )
        SELECT id, channel, false AS misleads,
               CASE WHEN length(pos::text) + 1 + octet_length(payload) > 7999 THEN pos::text ELSE pos || ' ' || payload END AS payload
        FROM numbered WHERE id IS NOT NULL
        UNION ALL
        -- Postgres would keep the first of a transaction's identical notifications, and end "on, off, on" as "off".
        SELECT max(id), channel, payload ~ '^[0-9]+ ', payload FROM taken WHERE NOT keep GROUP BY channel, payload
        ORDER BY id
    LOOP
        IF message.misleads THEN
            PERFORM pgherald._mark_mixed(message.channel, present);
        END IF;
        PERFORM pg_notify(message.channel, message.payload);
    END LOOP;
    delivered := cardinality(places);
    PERFORM setval('pgherald._delivered', coalesce(pg_sequence_last_value('pgherald._delivered'), 0) + delivered);
END $$;

-- _prune_published deletes a batch of what has outlived its retention, and returns whether there is more.
-- It takes a start of each channel, so that what is kept has no hole even if the clock has gone back.
CREATE OR REPLACE FUNCTION pgherald._prune_published() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    batch   CONSTANT int := 2000;
    cutoff  timestamptz := clock_timestamp() - pgherald._setting('keep_published', '');
    expired record;
    pruned  bigint;
    total   int := 0;
BEGIN
    FOR expired IN
        SELECT channel, max(pos) AS pos, count(*) AS n
        FROM (SELECT channel, pos FROM pgherald._published WHERE published_at < cutoff ORDER BY published_at LIMIT batch) oldest
        GROUP BY channel
    LOOP
        PERFORM pg_advisory_xact_lock(1885825124, 6);
        total := total + expired.n;
        pruned := (SELECT pruned_pos FROM pgherald._channels WHERE channel = expired.channel);
        CONTINUE WHEN expired.pos <= pruned;
        UPDATE pgherald._channels SET pruned_pos = expired.pos,
            pruned_epoch = (SELECT epoch FROM pgherald._published WHERE channel = expired.channel AND pos = expired.pos)
        WHERE channel = expired.channel;
        DELETE FROM pgherald._published WHERE channel = expired.channel AND pos > pruned AND pos <= expired.pos;
    END LOOP;
    RETURN total = batch;
END $$;

CALL pgherald._publish('notify', 'publish', 'last_position', 'history', 'list_channels', 'channel_stats', '_sequence');
-- A lone INSERT has no plan to steer, and the settings for that would add a twentieth to a sender's work.
ALTER FUNCTION pgherald.notify RESET ALL SET search_path = pg_catalog, pg_temp;
ALTER FUNCTION pgherald.publish RESET ALL SET search_path = pg_catalog, pg_temp;
