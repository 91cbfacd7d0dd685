package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

// wantDoctor compares with the output's runs of white space made one space.
func wantDoctor(t *testing.T, status int, args []string, parts ...string) {
	t.Helper()
	stdout, stderr, err := cmdtest.Run(t, append([]string{"doctor"}, args...)...)
	if exitStatus(err) != status {
		t.Errorf("%v: got %v, want status %d\n%s%s", args, err, status, stdout, stderr)
	}
	wantText(t, regexp.MustCompile(`\s+`).ReplaceAllString(stdout+stderr, " "), parts...)
}

func TestDoctorSaysWhatToFix(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{Settings: map[string]string{"max_connections": "40"}})
	dsn := postgres.DSN("postgres")
	as := func(role string) string { return strings.Replace(dsn, "postgres@", role+"@", 1) }
	wantDoctor(t, 0, []string{"--upstream", dsn}, "ok notifications LISTEN and NOTIFY work", "ok logins", "ok job schema not installed", "ok backends", "ok relays")
	wantDoctor(t, 2, []string{"--upstream", dsn, "--config", configFile(t, "\npool_size = 0")}, "pgherald.toml:2: pool_size")
	wantDoctor(t, 1, []string{"--upstream", as("nobody")}, `FAIL connection role "nobody" does not exist fix: Create the role`)
	wantDoctor(t, 1, []string{"--upstream", postgres.DSN("missing")}, "fix: Name an existing database")

	if err := installJobSchema(patiently(t), dsn); err != nil {
		t.Fatal(err)
	}
	pgtest.Exec(t, dsn, "SELECT pg_create_logical_replication_slot('pgherald_forgotten_1', 'pgoutput')")
	pgtest.Exec(t, dsn, "CREATE ROLE plain LOGIN; SET password_encryption = md5; CREATE ROLE dated LOGIN PASSWORD 'x'")
	certificate := testcert.NewAuthority(t).Issue(t)
	wantDoctor(t, 0, []string{"--upstream", dsn, "--pool-size", "50", "--max-clients", "2000000000",
		"--client-tls-cert-file", certificate.CertFile, "--client-tls-key-file", certificate.KeyFile},
		"warn open files", "warn client TLS the certificate expires", "SCRAM cannot use: dated", "warn backends Postgres allows 37",
		"ok job schema up to date", "keep WAL: pgherald_forgotten_1")
	wantDoctor(t, 0, []string{"--upstream", dsn, "--max-server-connections", "12"}, "at most 12, too few for a pool of 20", "ok job scheduler on")
	pgtest.Exec(t, dsn, "GRANT CREATE ON DATABASE postgres TO plain")
	wantDoctor(t, 0, []string{"--upstream", dsn, "--max-server-connections", "37"}, "leaves none")
	wantDoctor(t, 0, []string{"--upstream", dsn, "--job-databases", "postgres"}, "ok job scheduler")
	wantDoctor(t, 1, []string{"--upstream", as("plain")}, "FAIL logins", "pg_authid", "FAIL job schema", "fix: GRANT USAGE ON SCHEMA pgherald")
	wantDoctor(t, 0, []string{"--upstream", as("plain"), "--auth", "trust", "--no-job-scheduler"}, "ok job schema installed, and not used")
	pgtest.Exec(t, dsn, `UPDATE pg_proc SET proacl = NULL WHERE proname IN ('cancel', 'retry');
		SELECT pgherald.schedule('s', '@yearly', 'q', 'k'); UPDATE pgherald._schedules SET error = 'no such zone'`)
	wantDoctor(t, 1, []string{"--upstream", dsn}, "FAIL job schema PUBLIC may run 2 functions", "fix: Run pgherald migrate")
	if err := installJobSchema(patiently(t), dsn); err != nil {
		t.Fatal(err)
	}
	wantDoctor(t, 0, []string{"--upstream", dsn}, "warn job schema the schedule 's' does not fire: no such zone")
	pgtest.Exec(t, dsn, "SELECT pgherald.enqueue('q', 'k'); ALTER SEQUENCE pgherald._job_ids RESTART")
	wantDoctor(t, 1, []string{"--upstream", dsn}, "FAIL job schema a sequence is behind", "pgherald._job_ids", "fix: Run pgherald migrate")

	if err := installJobSchema(patiently(t), dsn); err != nil {
		t.Fatal(err)
	}
	standby := pgtest.Start(t, localpg.Options{StandbyOf: postgres, Settings: map[string]string{"wal_level": "replica"}})
	relay := configFile(t, "[[relay]]\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'wal'")
	wantDoctor(t, 1, []string{"--upstream", standby.DSN("postgres"), "--config", relay}, `FAIL relay "outbox" cannot start`)
	wantDoctor(t, 0, []string{"--upstream", standby.DSN("postgres")},
		"warn notifications the server is a standby", "fix: Name the primary")
	standby.Stop()
	wantDoctor(t, 1, []string{"--upstream", standby.DSN("postgres")}, "FAIL connection could not connect", "fix: Check the host")
}

func TestDoctorChecksEachClusterUnderItsName(t *testing.T) {
	t.Parallel()
	first := pgtest.Start(t, localpg.Options{Settings: map[string]string{"max_connections": "40"}})
	second := pgtest.Start(t, localpg.Options{Settings: map[string]string{"max_connections": "50"}})
	file := configFile(t, fmt.Sprintf(`upstream = %q
		[clusters.broken]
		upstream = %q
		[clusters.second]
		upstream = %q
		max_server_connections = 12
		[[relay]]
		cluster = "second"
		table = "outbox"
		to = "jobs:events"`, first.DSN("postgres"), first.DSN("missing"), second.DSN("postgres")))
	stdout, stderr, err := cmdtest.Run(t, "doctor", "--config", file)
	parts := strings.Split(stdout, "\ncluster ")
	if exitStatus(err) != 1 || len(parts) != 4 || strings.Count(stdout, "open files") != 1 {
		t.Fatalf("%v\n%s%s", err, stdout, stderr)
	}
	wantText(t, parts[1], "default\n", first.Addr(), "Postgres allows 37")
	wantText(t, parts[2], "broken\nFAIL", "Name an existing database in this cluster's upstream")
	wantText(t, parts[3], "second\n", second.Addr(), "allows 47 connections, and pgherald opens at most 12", `"outbox" cannot start`)
	wantText(t, stderr, "2 of the checks failed")

	stdout, _, err = cmdtest.Run(t, "doctor", "--upstream", first.DSN("postgres"))
	if err != nil || strings.Contains(stdout, "cluster") || strings.Contains(stdout, "\n\n") {
		t.Errorf("without clusters: %v\n%s", err, stdout)
	}
}

func TestDoctorSaysWhichHostsAreStandbys(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	stranger, strangersStandby := primaryAndStandby(t)
	stranger.Stop()
	pgtest.Exec(t, primary.DSN("postgres"), "CREATE ROLE plain LOGIN")
	readers := configFile(t, readingDatabases)
	mixed := upstreamAt(standby.Addr(), strangersStandby.Addr(), stranger.Addr(), primary.Addr())
	wantDoctor(t, 0, []string{"--config", readers, "--upstream", mixed},
		"ok standbys the primary is followed by "+standby.Addr()+" warn", "ok timelines",
		"warn standby "+strangersStandby.Addr()+" is passed over: it belongs to another cluster",
		"warn standby "+stranger.Addr()+" is passed over: could not connect")

	plain := []string{"--config", readers, "--auth", "trust", "--upstream", strings.Replace(primary.DSN("postgres"), "postgres@", "plain@", 1)}
	wantDoctor(t, 0, plain, "warn standbys there is none, so the primary serves all reads of: fresh, stale",
		"warn timelines", "fix: GRANT pg_read_all_stats TO plain")
	pgtest.Exec(t, primary.DSN("postgres"), "GRANT pg_read_all_stats TO plain")
	wantDoctor(t, 0, plain, "ok timelines")

	both := upstreamAt(primary.Addr(), standby.Addr())
	pgtest.Exec(t, primary.DSN("postgres"), "REVOKE EXECUTE ON FUNCTION pg_current_wal_insert_lsn FROM PUBLIC")
	wantDoctor(t, 0, []string{"--config", readers, "--auth", "trust", "--upstream", strings.Replace(both, "postgres@", "plain@", 1)},
		"warn standbys none can be used without the primary's position in the WAL: permission denied")

	file := configFile(t, fmt.Sprintf("[clusters.other]\nupstream = %q\n[databases.a]\ncluster = 'other'\ntarget = 'standby'", both))
	stdout, stderr, err := cmdtest.Run(t, "doctor", "--config", file, "--upstream", both)
	ofDefault, ofOther, _ := strings.Cut(stdout, "cluster other\n")
	if err != nil || strings.Contains(ofDefault, "standbys") || !strings.Contains(ofOther, "followed by "+standby.Addr()) {
		t.Errorf("%v\n%s%s", err, stdout, stderr)
	}
}
