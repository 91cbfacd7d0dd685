// Package jobschema holds the questions about the schema pgherald that both the migration and doctor ask.
package jobschema

// OpenFunctionsSQL selects the OIDs of the functions that run with their owner's rights, and from
// which PUBLIC's default right was never revoked, as after a restore with --no-acl. That default is
// the first item of an access list, whereas a deliberate GRANT TO PUBLIC comes after the owner's.
const OpenFunctionsSQL = `SELECT f.oid FROM pg_catalog.pg_proc f JOIN pg_catalog.pg_namespace n ON n.oid = f.pronamespace
        WHERE n.nspname = 'pgherald' AND f.prosecdef AND (f.proacl IS NULL OR f.proacl[1]::text LIKE '=%')`

// VersionSQL selects the version of a schema that has the table migrations. That table is empty after a
// dump without data, or a test suite's TRUNCATE. Version 7, which added relays, recorded itself nowhere else.
const VersionSQL = `SELECT coalesce(
            greatest((SELECT max(version) FROM pgherald.migrations),
                     (SELECT substring(prosrc FROM '[0-9]+')::int FROM pg_catalog.pg_proc WHERE oid = to_regproc('pgherald._version'))),
            CASE WHEN to_regclass('pgherald.relays') IS NULL THEN 0 ELSE 7 END)`
