package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

var pgbenchReport = regexp.MustCompile(`(?s)actually processed: (\d+).*tps = ([\d.]+)`)

// commits has 32 writers insert a row and announce it. A commit_delay of 1 ms stands for a disk whose flush takes that long.
func (l *lab) commits(ctx context.Context) error {
	for _, delay := range []int{1000, 0} {
		for _, sql := range []string{"ALTER SYSTEM SET commit_siblings = 0", "ALTER SYSTEM SET commit_delay = " + strconv.Itoa(delay), "SELECT pg_reload_conf()"} {
			if _, err := l.conn.Exec(ctx, sql); err != nil {
				return err
			}
		}
		rates, lags := map[string][]float64{}, map[string][]float64{}
		for range *rounds {
			for _, function := range functions {
				rate, lag, err := l.commitTurn(ctx, function)
				if err != nil {
					return err
				}
				rates[function], lags[function] = append(rates[function], rate), append(lags[function], lag)
			}
		}
		for _, function := range functions {
			rate := quantile(rates[function], 0.5)
			fmt.Printf("32 writers, commit_delay %4d  %-16s %6.0f commits/s  ratio %4.1f  all heard at most %.0f ms after the writers ended\n",
				delay, function, rate, rate/quantile(rates["pg_notify"], 0.5), quantile(lags[function], 1))
		}
	}
	return nil
}

// commitTurn checks that a listener hears as many messages as were committed.
func (l *lab) commitTurn(ctx context.Context, function string) (rate, lag float64, err error) {
	group, ctx := errgroup.WithContext(ctx)
	var heard, committed int
	var ended time.Time
	group.Go(func() error {
		for ; ; heard++ {
			n, err := l.listener.WaitForNotification(ctx)
			if err != nil || n.Payload == "end" {
				return err
			}
		}
	})
	group.Go(func() error {
		pgbench := exec.CommandContext(ctx, filepath.Join(l.Bin, "pgbench"), "-n", "-c32", "-Mprepared", "-T", strconv.Itoa(*turn), "-f-", l.DSN("postgres"))
		pgbench.Stdin = strings.NewReader("WITH o AS (INSERT INTO orders DEFAULT VALUES RETURNING id) SELECT " + function + "('orders', id::text) FROM o")
		output, err := pgbench.CombinedOutput()
		ended = time.Now()
		report := pgbenchReport.FindStringSubmatch(string(output))
		if err != nil || report == nil {
			return fmt.Errorf("pgbench: %w\n%s", err, output)
		}
		if _, err := fmt.Sscan(report[1]+" "+report[2], &committed, &rate); err != nil {
			return err
		}
		_, err = l.conn.Exec(ctx, "SELECT pgherald.notify('orders', 'end')")
		return err
	})
	if err = group.Wait(); err == nil && heard != committed {
		err = fmt.Errorf("%s: %d commits, and %d messages heard", function, committed, heard)
	}
	return rate, milliseconds(ended), err
}
