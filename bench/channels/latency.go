package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/internal/scheduler"
)

// delay counts from just before COMMIT is sent, so the sender's own flush is included.
func (l *lab) delay(ctx context.Context, function string) (float64, error) {
	if _, err := l.conn.Exec(ctx, "BEGIN; INSERT INTO orders DEFAULT VALUES; SELECT "+function+"('orders', '')"); err != nil {
		return 0, err
	}
	began := time.Now()
	if _, err := l.conn.Exec(ctx, "COMMIT"); err != nil {
		return 0, err
	}
	_, err := l.listener.WaitForNotification(ctx)
	return milliseconds(began), err
}

func (l *lab) latency(ctx context.Context) error {
	time.Sleep(2 * time.Second) // for the gate to shut
	delays := map[string][]float64{}
	for range 200 {
		for _, function := range functions {
			time.Sleep(10 * time.Millisecond)
			delay, err := l.delay(ctx, function)
			if err != nil {
				return err
			}
			delays[function] = append(delays[function], delay)
		}
	}
	for _, function := range functions {
		fmt.Printf("idle, COMMIT to listener  %-16s p50 %.2f ms  p99 %.2f ms\n", function, quantile(delays[function], 0.5), quantile(delays[function], 0.99))
	}
	return nil
}

// flood times single messages on one channel while a large transaction on another is written and delivered.
func (l *lab) flood(ctx context.Context) error {
	conn, err := l.connect(ctx, nil)
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	var sequencer int
	if err := conn.QueryRow(ctx, "SELECT pid FROM pg_locks WHERE (classid, objid) = (1885825124, 2) AND granted").Scan(&sequencer); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	began := time.Now()
	group.Go(func() error {
		_, err := conn.Exec(ctx, "SELECT count(pgherald.publish('flood', n::text)) FROM generate_series(1, $1::int) n", *flood)
		fmt.Printf("one transaction of %d messages: written in %.1f s\n", *flood, time.Since(began).Seconds())
		return err
	})
	group.Go(func() error {
		var delays []float64
		memory := map[int]int{}
		for delivered := 0; delivered < *flood; time.Sleep(20 * time.Millisecond) {
			delay, err := l.delay(ctx, "pgherald.publish")
			if err != nil {
				return err
			}
			delays = append(delays, delay)
			for _, pid := range []int{sequencer, int(conn.PgConn().PID())} {
				size, err := privateKiB(pid)
				if err != nil {
					return err
				}
				memory[pid] = max(memory[pid], size)
			}
			if err := l.conn.QueryRow(ctx, "SELECT pgherald.last_position('flood')").Scan(&delivered); err != nil {
				return err
			}
		}
		fmt.Printf("  all delivered after %.1f s; another channel meanwhile: p50 %.0f ms  max %.0f ms; private memory at most: sequencer's backend %d MiB, sender's %d MiB\n",
			time.Since(began).Seconds(), quantile(delays, 0.5), quantile(delays, 1), memory[sequencer]>>10, memory[int(conn.PgConn().PID())]>>10)
		return nil
	})
	return group.Wait()
}

func privateKiB(pid int) (size int, err error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err == nil {
		_, rest, _ := strings.Cut(string(status), "RssAnon:")
		_, err = fmt.Sscan(rest, &size)
	}
	return size, err
}
