package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/internal/localpg"
)

const (
	standbyReaders  = 16
	writesPerSecond = 200
)

const standbyConfig = `
[databases.fresh]
dbname = "postgres"
target = "standby"

[databases.relaxed]
dbname = "postgres"
target = "standby"
max_staleness = "1s"
`

// readRoute is one way to a standby.
type readRoute struct {
	title    string
	pooler   *pooler
	database string
}

type readSample struct{ perSecond, onStandby float64 }

// standbys compares reads that are never stale with those of a plain pool in front of the same standby.
func standbys(ctx context.Context, l *lab) (err error) {
	if _, err := l.pgbench(ctx, l.postgres.DSN("postgres"), "-i", "-s", "5"); err != nil {
		return err
	}
	standby, err := localpg.Start(ctx, localpg.Options{
		StandbyOf: l.postgres, Settings: map[string]string{"max_connections": "2100", "shared_buffers": "256MB"},
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, standby.Close()) }()
	config := filepath.Join(l.dir, "standbys.toml")
	if err := os.WriteFile(config, []byte(standbyConfig), 0o600); err != nil {
		return err
	}
	write := "\\set id random(1, 50)\nUPDATE pgbench_tellers SET tbalance = tbalance + 1 WHERE tid = :id\n"
	if err := os.WriteFile(filepath.Join(l.dir, "write.sql"), []byte(write), 0o600); err != nil {
		return err
	}
	both := "postgres://postgres@" + l.postgres.Addr() + "," + standby.Addr() + "/postgres?sslmode=disable"
	routing, err := l.startPgherald(ctx, "--upstream", both, "--config", config)
	if err != nil {
		return err
	}
	defer routing.stop()
	plain, err := l.startPgherald(ctx, "--upstream", standby.DSN("postgres"))
	if err != nil {
		return err
	}
	defer plain.stop()

	routes := []readRoute{
		{"A plain pool before the standby, which may be stale", plain, "postgres"},
		{"Never stale", routing, "fresh"},
		{"`max_staleness = \"1s\"`", routing, "relaxed"},
		{"A plain pool before the primary", routing, "postgres"},
	}
	samples, err := takeTurns("standbys", routes, func(route readRoute) (readSample, error) { return l.readTurn(ctx, route) })
	if err != nil {
		return err
	}
	rate := func(s readSample) float64 { return s.perSecond }
	var rows []string
	for i, route := range routes {
		own := median(samples[i], rate)
		rows = append(rows, fmt.Sprintf("| %s | %.0f | %.2f | %.1f%% |",
			route.title, own, own/median(samples[0], rate), 100*median(samples[i], func(s readSample) float64 { return s.onStandby })))
	}
	printTable([]string{fmt.Sprintf("%d readers beside %d writes a second", standbyReaders, writesPerSecond), "Reads/s", "Ratio", "On the standby"}, rows)
	return nil
}

func (l *lab) readTurn(ctx context.Context, route readRoute) (sample readSample, err error) {
	seconds := strconv.Itoa(int(turn.Seconds()))
	before, err := l.readsOnPrimary(ctx)
	if err != nil {
		return sample, err
	}
	var output string
	var group errgroup.Group
	group.Go(func() error {
		_, err := l.pgbench(ctx, l.postgres.DSN("postgres"), "-n", "-f", filepath.Join(l.dir, "write.sql"), "-c", "2", "-R", strconv.Itoa(writesPerSecond), "-T", seconds)
		return err
	})
	group.Go(func() (err error) {
		dsn := "postgres://postgres@" + address(route.pooler.port) + "/" + route.database + "?sslmode=disable"
		output, err = l.pgbench(ctx, dsn, "-n", "-S", "-c", strconv.Itoa(standbyReaders), "-j", "2", "-T", seconds)
		return err
	})
	if err := group.Wait(); err != nil {
		return sample, err
	}
	result := pgbenchResult.FindStringSubmatch(output)
	if result == nil {
		return sample, fmt.Errorf("no result in %q", output)
	}
	reads, _ := strconv.ParseFloat(result[1], 64) // the pattern has only digits
	sample.perSecond, _ = strconv.ParseFloat(result[2], 64)
	after, err := l.readsOnPrimary(ctx)
	sample.onStandby = 1 - (after-before)/reads
	return sample, err
}

// readsOnPrimary is Postgres's own count. A backend reports its share at the latest when it ends, so the readers' are ended.
func (l *lab) readsOnPrimary(ctx context.Context) (reads float64, err error) {
	conn, err := pgx.Connect(ctx, l.postgres.DSN("postgres"))
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, conn.Close(ctx)) }()
	if _, err := conn.Exec(ctx, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'pgbench'"); err != nil {
		return 0, err
	}
	err = conn.QueryRow(ctx, "SELECT idx_scan FROM pg_stat_user_tables WHERE relname = 'pgbench_accounts'").Scan(&reads)
	return reads, err
}
