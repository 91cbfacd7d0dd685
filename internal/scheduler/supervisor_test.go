package scheduler_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func supervise(t *testing.T, home string) (s *scheduler.Supervisor, stop func()) {
	server := pgtest.Shared(t)
	s = scheduler.NewSupervisor(func(database string) *pgx.ConnConfig {
		if database == "" {
			database = home
		}
		config, err := pgx.ParseConfig(server.DSN(database))
		if err != nil {
			t.Error(err)
		}
		return config
	}, slog.New(slog.NewTextHandler(t.Output(), nil)))
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := s.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-ended }
	t.Cleanup(stop)
	return s, stop
}

func install(t *testing.T, database string) {
	conn := pgtest.Connect(t, pgtest.Shared(t).DSN(database))
	if _, _, err := jobqueue.Migrate(t.Context(), conn); err != nil {
		t.Fatal(err)
	}
	scheduler.Close(conn)
}

func leads(t *testing.T, s *scheduler.Supervisor, database string) bool {
	all, _ := s.Stats(t.Context()) // a database may just be going
	return slices.ContainsFunc(all, func(d scheduler.Stats) bool { return d.Database == database && d.Leader })
}

func TestTheSupervisorFollowsADatabaseThroughItsLife(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	admin := pgtest.Connect(t, server.DSN("postgres"))
	s, _ := supervise(t, "postgres")
	s.Use(database)
	s.Use(database)
	pgtest.Eventually(t, "it has come and gone", func() (gone bool) {
		err := admin.QueryRow(t.Context(), "SELECT sessions > 0 AND numbackends = 0 FROM pg_stat_database WHERE datname = $1", database).Scan(&gone)
		return err == nil && gone
	})
	install(t, database)
	pgtest.Eventually(t, "it finds the schema", func() bool { return leads(t, s, database) })

	pgtest.Exec(t, server.DSN("postgres"), "DROP DATABASE "+database) // without FORCE
	pgtest.Eventually(t, "it lets go", func() bool {
		all, err := s.Stats(t.Context())
		return err == nil && len(all) == 0
	})
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+database)
	install(t, database)
	pgtest.Eventually(t, "it is back", func() bool { return leads(t, s, database) })
}

func TestOneSupervisorLeadsAndAnotherTakesOver(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	install(t, database)
	pgtest.Exec(t, server.DSN(database), `
		SELECT pgherald.enqueue('q', 'k', key => 'a') FROM generate_series(1, 3);
		SELECT pgherald.enqueue('q', 'k') FROM generate_series(1, 2);
		SELECT pgherald.give_up(id, attempt, '') FROM pgherald.claim('q', 1);
		SELECT pgherald.claim('q', 1, '1 hour'), pgherald.pause('q')`)
	first, stopFirst := supervise(t, database)
	pgtest.Eventually(t, "the first leads", func() bool { return leads(t, first, database) })

	old := pgtest.Connect(t, server.DSN(database))
	if _, err := old.Exec(t.Context(), "LISTEN pgherald_jobs_q; COMMIT; BEGIN; SELECT pg_current_xact_id()"); err != nil {
		t.Fatal(err)
	}
	second, _ := supervise(t, database)
	var all []scheduler.Stats
	pgtest.Eventually(t, "the second reports", func() bool {
		all, _ = second.Stats(t.Context())
		return len(all) == 1
	})
	got := all[0].Queues[0]
	want := scheduler.QueueStats{Queue: "q", Paused: true, Pending: 3, Ready: 2, InProgress: 1, Failed: 1, OldestReady: got.OldestReady}
	if all[0].Leader || all[0].OldestTransaction <= 0 || got != want || got.OldestReady <= 0 {
		t.Fatalf("got %+v", all)
	}
	if _, err := old.Exec(t.Context(), "ROLLBACK"); err != nil {
		t.Fatal(err)
	}

	stopFirst()
	pgtest.Eventually(t, "the second leads", func() bool { return leads(t, second, database) })
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	if _, err := old.WaitForNotification(ctx); err != nil {
		t.Fatalf("the new leader did not ring: %v", err)
	}
}

func TestALastingFaultIsLoggedOnce(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	install(t, database)
	// Its text differs each time, as that of a network error does.
	pgtest.Exec(t, server.DSN(database), `CREATE SEQUENCE public.attempts;
		CREATE OR REPLACE FUNCTION pgherald._tick() RETURNS interval LANGUAGE plpgsql SECURITY DEFINER
		AS $$BEGIN RAISE 'attempt %', nextval('public.attempts'); END$$`)
	config, err := pgx.ParseConfig(server.DSN(database))
	if err != nil {
		t.Fatal(err)
	}
	var log strings.Builder
	s := scheduler.NewSupervisor(func(string) *pgx.ConnConfig { return config }, slog.New(slog.NewTextHandler(&log, nil)))
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- s.Run(ctx) }()
	conn := pgtest.Connect(t, server.DSN(database))
	pgtest.Eventually(t, "it has tried three times", func() (has bool) {
		return conn.QueryRow(t.Context(), "SELECT last_value >= 3 FROM attempts").Scan(&has) == nil && has
	})
	if stop(); <-ended != nil || strings.Count(log.String(), "cannot run") != 1 || strings.Count(log.String(), "started") != 1 {
		t.Errorf("the log:\n%s", &log)
	}
}

func TestASchedulerThatCannotDeliverMessagesDoesNotLead(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	install(t, database)
	role := "scheduler_of_" + database
	pgtest.Exec(t, server.DSN(database), "CREATE ROLE "+role+" LOGIN; SELECT pgherald.grant_access('"+role+"');"+
		"REVOKE EXECUTE ON FUNCTION pgherald._sequence FROM "+role)
	s := &scheduler.Scheduler{Connect: func(ctx context.Context, _ pgconn.NotificationHandler) (*pgx.Conn, error) {
		return pgx.Connect(ctx, strings.Replace(server.DSN(database), "postgres@", role+"@", 1))
	}}
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	if err := s.Run(ctx); !strings.Contains(err.Error(), "migrate --grant ROLE") {
		t.Errorf("got %v, want the advice to grant access", err)
	}
}
