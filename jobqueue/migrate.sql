-- Installs or upgrades the schema pgherald, from any earlier version. It is one statement, and safe to repeat.
DO $pgherald$
DECLARE
    latest     CONSTANT int := {{latest}};
    stamp      CONSTANT text := 'SELECT {{latest}} -- definitions {{digest}}';
    old_path   CONSTANT text := current_setting('search_path');
    old_role   CONSTANT text := current_setting('role');
    installed  int := 0;
    owner      name;
    grants     jsonb;
    full_users name[];
    command    text;
    lagging    boolean := false;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM pg_advisory_xact_lock(1885825124, 1);

    owner := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = to_regclass('pgherald.migrations'));
    IF owner IS NOT NULL THEN
        installed := ({{version}});
    ELSE
        -- An empty schema may have been made beforehand, for a role that may not create one.
        IF to_regnamespace('pgherald') IS NULL THEN
            CREATE SCHEMA pgherald;
        END IF;
        CREATE TABLE pgherald.migrations (version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
    END IF;
    IF installed > latest THEN
        RAISE 'the schema is at version %, newer than version % of this release: upgrade pgherald', installed, latest;
    END IF;
    IF EXISTS (SELECT FROM pg_proc WHERE oid = to_regproc('pgherald._version') AND prosrc = stamp)
        AND (SELECT max(version) FROM pgherald.migrations) = latest AND NOT EXISTS ({{open}})
    THEN
        IF has_function_privilege(to_regproc('pgherald._lagging_sequences'), 'EXECUTE') THEN
            lagging := EXISTS (SELECT FROM pgherald._lagging_sequences());
        END IF;
        IF NOT lagging THEN
            PERFORM set_config('search_path', old_path, true);
            RETURN;
        END IF;
    END IF;

    -- The functions run as their owner, who must therefore own what an administrator's upgrade adds.
    IF owner <> current_user THEN
        PERFORM set_config('role', owner, true);
    END IF;

    -- A function that is dropped and made again would lose its grants.
    grants := (SELECT jsonb_agg(jsonb_build_object('name', proname, 'grantee', a.grantee, 'grantable', a.is_grantable))
               FROM pg_proc p, aclexplode(proacl) a
               WHERE pronamespace = 'pgherald'::regnamespace AND a.grantee <> proowner
                 AND (a.grantee <> 0 OR prosecdef AND p.oid NOT IN ({{open}})));
    -- Whoever was granted everything also gets what is new.
    full_users := ARRAY(
        WITH needed(acl) AS (
            SELECT proacl FROM pg_proc WHERE pronamespace = 'pgherald'::regnamespace AND prosecdef AND proname <> '_relay_capture'
            UNION ALL
            SELECT relacl FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace AND relkind = 'v')
        SELECT rolname FROM pg_roles r WHERE rolname <> owner AND (
            SELECT bool_and(r.oid IN (SELECT grantee FROM aclexplode(acl) WHERE privilege_type IN ('EXECUTE', 'SELECT'))) FROM needed));

{{scripts}}
    CALL pgherald._repair_sequences();

    -- The rows are for releases that know nothing else. The definition survives a dump without data.
    INSERT INTO pgherald.migrations (version) SELECT generate_series(1, latest) ON CONFLICT DO NOTHING;
    GRANT SELECT ON pgherald.migrations TO PUBLIC;
    EXECUTE format('CREATE OR REPLACE FUNCTION pgherald._version() RETURNS int LANGUAGE sql AS %L', stamp);

    FOR command IN
        SELECT format('GRANT EXECUTE ON ROUTINE %s TO %s %s', p.oid::regprocedure,
                      CASE g.grantee WHEN 0 THEN 'PUBLIC' ELSE g.grantee::regrole::text END,
                      CASE WHEN g.grantable THEN 'WITH GRANT OPTION' END)
        FROM jsonb_to_recordset(grants) g(name name, grantee oid, grantable boolean)
        JOIN pg_proc p ON p.proname = g.name AND p.pronamespace = 'pgherald'::regnamespace AND pg_has_role(p.proowner, 'USAGE')
    LOOP
        EXECUTE command;
    END LOOP;
    PERFORM pgherald.grant_access(grantee) FROM unnest(full_users) grantee;

    PERFORM set_config('role', old_role, true), set_config('search_path', old_path, true);
END $pgherald$;
