package compat_test

import (
	"flag"
	"fmt"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

var (
	caseFiles = flag.String("cases", "testdata/*.cases", "the files of cases to play")
	show      = flag.Bool("show", false, "print what Postgres answers to each case")
)

// A wait for a backend fails before the player's patience does, so that a missed release reads as one.
func poolOfFour() proxy.Settings {
	return proxy.Settings{Pool: proxy.PoolSettings{Size: 4, WaitTimeout: rig.Patience * 3 / 4}}
}

func TestCases(t *testing.T) {
	t.Parallel()
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		return rig.Start(t, dsn(stage.Postgres, "postgres"), poolOfFour()).Addr
	}, *caseFiles)
}

// playCases gives each case a server of its own, so that one that fails does so alone too.
func playCases(t *testing.T, start func(*testing.T, *conversation.Stage) (addr string), patterns ...string) {
	cases, err := conversation.Load(patterns...)
	if err != nil {
		t.Fatal(err)
	}
	stage := conversation.Stage{Postgres: postgres(t), Database: pgtest.Database(t, pgtest.Shared(t)), Patience: rig.Patience}
	admin := rig.Connect(t, stage.Postgres, stage.Database)
	for _, c := range cases {
		t.Run(c.File+"/"+c.Title, func(t *testing.T) {
			admin := admin.In(t)
			emptyDatabase(admin)
			want, err := stage.Record(c)
			if *show {
				fmt.Printf("== %s\n%s", c.Title, want)
			}
			if err != nil {
				t.Fatalf("on Postgres, %v", err)
			}
			emptyDatabase(admin)
			stage := stage
			addr := start(t, &stage)
			if err := stage.Compare(c, addr, want); err != nil {
				t.Error(err)
			}
		})
	}
}

// emptyDatabase is many times cheaper than a new one.
func emptyDatabase(c rig.Client) {
	c.T.Helper()
	c.Run(`DO $$
		DECLARE
			schema text;
		BEGIN
			LOOP
				PERFORM pg_stat_clear_snapshot();
				PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
					WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend';
				EXIT WHEN NOT FOUND;
				PERFORM pg_sleep(0.002);
			END LOOP;
			FOR schema IN SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema)' LOOP
				EXECUTE format('DROP SCHEMA %I CASCADE', schema);
			END LOOP;
			CREATE SCHEMA public;
			GRANT USAGE ON SCHEMA public TO public;
			DELETE FROM pg_db_role_setting USING pg_database d WHERE setdatabase = d.oid AND datname = current_database();
		END$$`)
}
