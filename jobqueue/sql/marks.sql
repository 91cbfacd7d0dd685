-- While an old transaction is open no dead row can be removed, and a scan from the front of an
-- index steps over every job that has finished since. So claims leave marks that say where the live
-- heads and hints begin. Marks are only appended, under the queue's lock, and the latest one counts.
--
-- Nothing may come to lie behind a mark unnoticed:
--   * A writer gets its transaction id first and reads the clock afterwards, and a mark is never later
--     than the start of its own transaction. So transactions with a higher id write ahead of the mark.
--   * The mark lists the open transactions with a lower id. Once one has ended, readers look back to its start.
--   * A head that becomes ready with an earlier turn comes with a hint, and _drain calls _rewind.
--   * Marks expire, in case the clock was set back or the rows were restored into another cluster.

-- _mark returns the queue's mark with look_back_to brought up to date. An expired one says nothing.
CREATE OR REPLACE FUNCTION pgherald._mark(q text) RETURNS pgherald._marks LANGUAGE plpgsql STABLE AS $$
DECLARE
    mark pgherald._marks;
BEGIN
    SELECT * INTO mark FROM pgherald._marks WHERE queue = q ORDER BY number DESC LIMIT 1;
    IF (clock_timestamp() BETWEEN mark.written_at AND mark.expires_at) IS NOT TRUE THEN
        mark.writer := NULL;
        mark.look_back_to := '-infinity';
        mark.first_expiry := '-infinity';
        mark.first_lease := '-infinity';
        mark.first_hint := '-infinity';
        RETURN mark;
    END IF;
    FOR i IN 1..cardinality(mark.unseen) LOOP
        IF pg_visible_in_snapshot(mark.unseen[i], pg_current_snapshot()) THEN
            mark.look_back_to := least(mark.look_back_to, mark.unseen_since[i]);
        END IF;
    END LOOP;
    RETURN mark;
END $$;

-- _stretches returns, in order, the parts of _heads_ready that can hold the queue's live entries.
CREATE OR REPLACE FUNCTION pgherald._stretches(mark pgherald._marks)
RETURNS TABLE (priority int, due timestamptz, id bigint, end_priority bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    priority := -2147483648;
    due := '-infinity';
    id := 0;
    FOR i IN 1..coalesce(cardinality(mark.priorities), 0) LOOP
        end_priority := mark.priorities[i];
        RETURN NEXT;
        priority := end_priority;
        due := least(mark.first_dues[i], mark.look_back_to);
        id := CASE WHEN due < mark.look_back_to THEN mark.first_ids[i] ELSE 0 END;
    END LOOP;
    end_priority := 2147483648;
    RETURN NEXT;
END $$;

-- _count_ready counts the ready heads that have no tenant.
CREATE OR REPLACE FUNCTION pgherald._count_ready(q text, most int) RETURNS int LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM pgherald._stretches(pgherald._mark(q)) s, LATERAL (
            SELECT FROM pgherald._heads
            WHERE queue = q AND state = 'ready' AND tenant IS NULL
              AND (priority, due, id) >= (s.priority, s.due, s.id) AND priority < s.end_priority
            ORDER BY priority, due, id LIMIT most) h
        LIMIT most) ready);
END $$;

-- _best_ready returns the first priority, from `start` on, of a ready head that has no tenant.
CREATE OR REPLACE FUNCTION pgherald._best_ready(mark pgherald._marks, q text, start bigint) RETURNS int LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT h.priority FROM pgherald._stretches(mark) s, LATERAL (
        SELECT priority FROM pgherald._heads
        WHERE queue = q AND state = 'ready' AND tenant IS NULL AND priority >= start
          AND (priority, due, id) >= (s.priority, s.due, s.id) AND priority < s.end_priority
        ORDER BY priority, due, id LIMIT 1) h LIMIT 1);
END $$;

-- _first_hints returns the queue's first hints, none later than the horizon.
CREATE OR REPLACE FUNCTION pgherald._first_hints(mark pgherald._marks, q text, most int, horizon timestamptz)
RETURNS TABLE (tid tid, id bigint, priority int) LANGUAGE plpgsql STABLE AS $$
DECLARE
    since CONSTANT timestamptz := least(mark.first_hint, mark.look_back_to);
BEGIN
    RETURN QUERY SELECT h.* FROM unnest(-2147483648 || mark.priorities, mark.priorities::bigint[] || 2147483648) s(first, next), LATERAL (
        SELECT ctid, h.id, h.priority FROM pgherald._hints h
        WHERE queue = q AND (h.priority, turn) >= (s.first, since) AND h.priority < s.next AND turn <= horizon
        ORDER BY h.priority, turn LIMIT most) h
    LIMIT most;
END $$;

-- _has_hints looks backwards, since the dead are at the front.
CREATE OR REPLACE FUNCTION pgherald._has_hints(mark pgherald._marks, q text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Two probes, since a backward scan would not stop at a bound on both columns.
    RETURN EXISTS (
        SELECT FROM (SELECT * FROM unnest(-2147483648 || mark.priorities, mark.priorities::bigint[] || 2147483648) s(first, next)
                     ORDER BY first DESC OFFSET 0) s
        WHERE (SELECT true FROM pgherald._hints WHERE queue = q AND priority > s.first AND priority < s.next ORDER BY priority DESC LIMIT 1)
           OR (SELECT true FROM pgherald._hints WHERE queue = q AND priority = s.first AND turn >= least(mark.first_hint, mark.look_back_to)
               ORDER BY turn DESC LIMIT 1));
END $$;

-- _rewind is for heads that became ready with turns from that time on. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._rewind(q text, turn timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    mark pgherald._marks := pgherald._mark(q);
BEGIN
    IF turn <= least(mark.writer_began, mark.look_back_to) THEN
        mark.number := nextval('pgherald._marks_number_seq');
        mark.look_back_to := turn;
        INSERT INTO pgherald._marks SELECT (mark).*;
    END IF;
END $$;

-- _survey returns a new mark. Being stable, it reads everything with one snapshot.
CREATE OR REPLACE FUNCTION pgherald._survey(q text, claimed_priorities int[]) RETURNS pgherald._marks LANGUAGE plpgsql STABLE AS $$
DECLARE
    old  pgherald._marks := pgherald._mark(q);
    mark pgherald._marks := old;
BEGIN
    mark.queue := q;
    mark.written_at := clock_timestamp();
    mark.writer := pg_current_xact_id();
    mark.writer_began := now();
    mark.look_back_to := 'infinity';
    IF old.writer IS NULL THEN
        mark.expires_at := mark.written_at + interval '30 seconds';
    END IF;

    SELECT array_agg(p ORDER BY p), array_agg(least(h.due, now()) ORDER BY p), array_agg(CASE WHEN h.due < now() THEN h.id ELSE 0 END ORDER BY p)
    INTO mark.priorities, mark.first_dues, mark.first_ids
    FROM (SELECT p FROM unnest(claimed_priorities || old.priorities || 0) WITH ORDINALITY given(p, place)
          GROUP BY p ORDER BY min(place) LIMIT 16) kept
    LEFT JOIN pgherald._stretches(old) s ON s.priority = p AND s.end_priority > p
    LEFT JOIN LATERAL (
        SELECT due, id FROM pgherald._heads
        WHERE queue = q AND state = 'ready' AND tenant IS NULL AND priority = p
          AND (due, id) >= (coalesce(s.due, '-infinity'), coalesce(s.id, 0))
        ORDER BY priority, due, id LIMIT 1) h ON true;

    -- It holds for the hints of those priorities, and for those that go first.
    mark.first_hint := (
        SELECT least(now(), min((
            SELECT turn FROM pgherald._hints WHERE queue = q AND priority = p
              AND turn >= CASE WHEN p = ANY (-2147483648 || old.priorities) THEN least(old.first_hint, old.look_back_to)
                  ELSE '-infinity' END
            ORDER BY turn LIMIT 1)))
        FROM unnest(-2147483648 || mark.priorities) p);
    mark.first_delay := least(now(), (SELECT due FROM pgherald._heads
        WHERE queue = q AND state = 'delayed' AND due BETWEEN least(old.first_delay, old.look_back_to) AND now() ORDER BY due LIMIT 1));
    IF old.first_expiry <= mark.written_at THEN
        mark.first_expiry := (
            SELECT coalesce(min(greatest(due, (SELECT deadline FROM pgherald._heartbeats b WHERE b.id = h.id AND b.attempt = h.attempt))), 'infinity')
            FROM pgherald._heads h WHERE queue = q AND state IN ('running', 'revoked'));
    END IF;
    IF EXISTS (SELECT FROM pgherald._limits WHERE queue = q) THEN
        mark.first_lease := (SELECT min(due) FROM pgherald._heads WHERE queue = q AND state = 'running' AND due >= old.first_lease);
    END IF;

    -- A snapshot leaves out the open transactions from its xmax on.
    SELECT coalesce(array_agg(x), '{}'), coalesce(array_agg(CASE
        WHEN old.writer IS NULL THEN '-infinity' WHEN x > old.writer THEN old.writer_began
        ELSE coalesce(old.unseen_since[array_position(old.unseen, x)], '-infinity') END), '{}')
    INTO mark.unseen, mark.unseen_since
    FROM (SELECT pg_snapshot_xip(pg_current_snapshot())
          UNION ALL
          SELECT generate_series(pg_snapshot_xmax(pg_current_snapshot())::text::bigint, mark.writer::text::bigint - 1)::text::xid8) open(x);
    RETURN mark;
END $$;

-- _move_mark ends a claim, whose leases end at the deadline. Needs the queue's lock.
CREATE OR REPLACE FUNCTION pgherald._move_mark(q text, claimed_priorities int[], deadline timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    mark pgherald._marks := pgherald._survey(q, claimed_priorities);
BEGIN
    mark.number := nextval('pgherald._marks_number_seq');
    mark.first_expiry := least(mark.first_expiry, deadline);
    mark.first_lease := least(mark.first_lease, deadline);
    INSERT INTO pgherald._marks SELECT (mark).*;
END $$;
