-- Logical replication copies rows and no sequences, and a runbook may set a sequence from its own column alone.
-- Migrate puts right what it finds behind, and doctor names it.

-- _lagging_sequences returns each sequence that is behind the rows, and the value that it needs.
CREATE OR REPLACE FUNCTION pgherald._lagging_sequences() RETURNS TABLE (name text, needed bigint) LANGUAGE plpgsql AS $$
DECLARE
    owned record;
BEGIN
    FOR owned IN
        SELECT d.objid::regclass AS sequence, d.refobjid::regclass AS relation, a.attname
        FROM pg_class s JOIN pg_depend d ON d.classid = s.tableoid AND d.objid = s.oid AND d.deptype IN ('a', 'i')
        JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
        WHERE s.relnamespace = 'pgherald'::regnamespace AND s.relkind = 'S'
    LOOP
        name := owned.sequence;
        EXECUTE format('SELECT max(%I) FROM %s', owned.attname, owned.relation) INTO needed;
        IF name = 'pgherald._job_ids' THEN
            -- The id of a job that has been removed must not come again.
            needed := greatest(needed, (SELECT max(id) FROM pgherald._removed), (SELECT max(predecessor) FROM pgherald._readers),
                (SELECT max(upper(ids)) - 1 FROM pgherald._forgotten
                    WHERE first_id >= (SELECT max(first_id) - 1024 FROM pgherald._forgotten)),
                (SELECT upper(ids) - 1 FROM pgherald._forgotten WHERE first_id = 0));
        END IF;
        IF needed > coalesce(pg_sequence_last_value(owned.sequence), 0) THEN
            RETURN NEXT;
        END IF;
    END LOOP;
    IF EXISTS (SELECT FROM pgherald._waits) AND NOT pgherald._any_job_has_waited() THEN
        RETURN QUERY SELECT 'pgherald._waits_used', 1::bigint;
    END IF;
END $$;

CREATE OR REPLACE PROCEDURE pgherald._repair_sequences() LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval(name, needed) FROM pgherald._lagging_sequences();
    IF FOUND THEN
        -- Marks name another cluster's transactions, and a predecessor may have ended without telling.
        DELETE FROM pgherald._marks;
        INSERT INTO pgherald._rechecks SELECT clock_timestamp(), predecessor, id, queue FROM pgherald._waits;
    END IF;
END $$;

CALL pgherald._publish('_lagging_sequences');
ALTER FUNCTION pgherald._lagging_sequences SET enable_seqscan = on;
