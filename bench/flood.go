package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const floodPayload = 7000

func floods(ctx context.Context, l *lab) error {
	if strings.Contains("bystanders", *match) {
		if err := bystanders(ctx, l); err != nil {
			return fmt.Errorf("bystanders: %w", err)
		}
	}
	if strings.Contains("endless", *match) {
		if err := endlessFlood(ctx, l); err != nil {
			return fmt.Errorf("endless: %w", err)
		}
	}
	return nil
}

// flood is numbered notifications on the channel "busy".
type flood struct {
	publisher *client
	sent      int
	last      atomic.Int64  // the number at which listeners leave
	over      chan struct{} // closed when they are to stop dawdling
}

func (f *flood) publish(count int) error {
	f.sent += count
	return f.publisher.exec(fmt.Sprintf("SELECT pg_notify('busy', lpad(n::text, %d, '0') || repeat('x', %d)) FROM generate_series(%d, %d) n",
		serialDigits, floodPayload-serialDigits, f.sent-count, f.sent-1))
}

// outcome is what one listener saw.
type outcome struct{ received, told int }

// follow reads one notification in each interval. It fails if one is out of order, or is missing without a 54000 in its place.
func (f *flood) follow(c *client, interval time.Duration) (seen outcome, err error) {
	if interval > 0 {
		// Linux would let the buffer grow to megabytes, and so take the backlog off the proxy.
		if err := c.Conn.(*net.TCPConn).SetReadBuffer(64 << 10); err != nil {
			return seen, err
		}
	}
	for expected, warned, due := 0, false, time.Now(); int64(expected) <= f.last.Load(); {
		_ = c.SetReadDeadline(time.Now().Add(patience))
		kind, body, err := c.next()
		if isLimitExceeded(err) {
			seen.told++
			return seen, nil
		} else if err != nil {
			return seen, fmt.Errorf("a listener that awaited notification %d: %w", expected, err)
		}
		if kind == 'N' {
			if err := serverError(body); !isLimitExceeded(err) {
				return seen, err
			}
			seen.told, warned = seen.told+1, true
			continue
		}
		serial, err := serialOf(body)
		if err != nil || serial < expected || serial > expected && !warned {
			return seen, errors.Join(err, fmt.Errorf("a listener expected notification %d and got %d", expected, serial))
		}
		seen.received, expected, warned = seen.received+1, serial+1, false
		if due = due.Add(interval); time.Until(due) > 0 {
			select {
			case <-time.After(time.Until(due)):
			case <-f.over:
			}
		}
	}
	return seen, nil
}

// bystander is the waits of one kind of request in one round.
type bystander struct {
	title          string
	before, during waits
}

// bystanders prints the medians of the rounds, and the worst round's p99.
func bystanders(ctx context.Context, l *lab) error {
	samples, err := takeTurns("bystanders", []*lab{l}, func(l *lab) ([]bystander, error) { return bystandersRound(ctx, l) })
	if err != nil {
		return err
	}
	var rows []string
	for i, kind := range samples[0][0] {
		var worst float64
		for _, round := range samples[0] {
			worst = max(worst, round[i].during.p99())
		}
		before := median(samples[0], func(round []bystander) float64 { return round[i].before.p99() })
		during := func(of func(waits) float64) float64 {
			return median(samples[0], func(round []bystander) float64 { return of(round[i].during) })
		}
		rows = append(rows, fmt.Sprintf("| %s | %.1f ms | %.1f ms | %.1f ms | %.1f ms | %.1f ms |",
			kind.title, before, during(waits.median), during(waits.p99), during(waits.longest), worst))
	}
	printTable([]string{"Bystander", "p99 before the flood", "Median during it", "p99", "Longest", "p99 of the worst round"}, rows)
	return nil
}

// bystandersRound times clients that have no part in a flood, before it and until its last listener has read it.
func bystandersRound(ctx context.Context, l *lab) ([]bystander, error) {
	const listeners, quietListeners, payloads = 1000, 100, 200
	const readInterval, askInterval = 50 * time.Millisecond, 10 * time.Millisecond
	proxy, err := l.startPgherald(ctx, "--pool-size", "4")
	if err != nil {
		return nil, err
	}
	defer proxy.stop()
	quiet, err := gather(ctx, proxy.port, quietListeners, 1)
	if err != nil {
		return nil, err
	}
	defer quiet.close()
	var all crowd
	defer all.close()
	plain, errPlain := all.join(ctx, proxy.port, 2, "SELECT 1")
	listening, errListening := all.join(ctx, proxy.port, 6, "LISTEN bench_0") // more than the pool has backends
	slow, errSlow := all.join(ctx, proxy.port, listeners, "LISTEN busy")
	direct, errDirect := all.join(ctx, l.postgres.Port, 1, "SELECT 1")
	if err := errors.Join(errDirect, errPlain, errListening, errSlow); err != nil {
		return nil, err
	}
	notifyQuiet := func() error { return errors.Join(quiet.publish(1), quiet.await(quiet.sent)) }
	probes := []struct {
		title    string
		requests []func() error
	}{
		{"`SELECT 1` straight on Postgres, which shows what the machine adds", running("SELECT 1", direct)},
		{"`SELECT 1` of a client that listens to nothing", running("SELECT 1", plain[:1])},
		{"`SELECT 1` of a quiet channel's listeners", running("SELECT 1", listening)},
		{"That channel's notification, from NOTIFY to the last of 100 listeners", []func() error{notifyQuiet}},
	}
	beside := func(work func() error) ([]waits, error) {
		ctx, cancel := context.WithCancel(ctx)
		results := make([]waits, len(probes))
		var group errgroup.Group
		for i, probe := range probes {
			group.Go(func() (err error) {
				results[i], err = timeRequests(ctx, askInterval, probe.requests...)
				return err
			})
		}
		err := work()
		cancel()
		return results, errors.Join(err, group.Wait())
	}

	before, err := beside(func() error { time.Sleep(*turn); return ctx.Err() })
	if err != nil {
		return nil, err
	}
	f := &flood{publisher: plain[1]}
	f.last.Store(payloads - 1)
	during, err := beside(func() error {
		var group errgroup.Group
		for _, c := range slow {
			group.Go(func() error {
				seen, err := f.follow(c, readInterval)
				if err == nil && seen.received != payloads {
					err = fmt.Errorf("a slow listener got %d of %d notifications", seen.received, payloads)
				}
				return err
			})
		}
		for f.sent < payloads {
			if err := f.publish(10); err != nil {
				return err
			}
		}
		return group.Wait()
	})
	if err != nil {
		return nil, err
	}
	results := make([]bystander, len(probes))
	for i, probe := range probes {
		results[i] = bystander{probe.title, before[i], during[i]}
	}
	return results, nil
}

// endlessFlood publishes many times max_total_lag, faster than all listeners but one read.
func endlessFlood(ctx context.Context, l *lab) error {
	const boundMiB, length, batch, batchInterval = 64, 10 * time.Second, 70, 10 * time.Millisecond
	proxy, err := l.startPgherald(ctx, "--pool-size", "4", "--max-total-lag", fmt.Sprint(boundMiB, "MiB"), "--log-level", "error")
	if err != nil {
		return err
	}
	defer proxy.stop()
	var all crowd
	defer all.close()
	publishers, err := all.join(ctx, proxy.port, 1, "SELECT 1")
	if err != nil {
		return err
	}
	f := &flood{publisher: publishers[0], over: make(chan struct{})}
	f.last.Store(math.MaxInt64)
	kinds := []struct {
		title, onLoss string
		interval      time.Duration
		seen          []outcome
	}{
		{"Keeps up", "close", 0, make([]outcome, 1)},
		{"Stop reading", "close", time.Hour, make([]outcome, 10)},
		{"Read 1.4 MB/s", "close", 5 * time.Millisecond, make([]outcome, 10)},
		// These stay, and so fill the queue again and again.
		{"Read 1.4 MB/s, with `on_loss = warn`", "warn", 5 * time.Millisecond, make([]outcome, 10)},
	}
	var readers errgroup.Group
	for _, kind := range kinds {
		clients, err := all.join(ctx, proxy.port, len(kind.seen), "LISTEN busy", "pgherald.on_loss", kind.onLoss)
		if err != nil {
			return err
		}
		for i, c := range clients {
			readers.Go(func() (err error) {
				kind.seen[i], err = f.follow(c, kind.interval)
				return err
			})
		}
	}

	progress("endless: %v of flood", length)
	flooding, cancel := context.WithTimeout(ctx, length)
	defer cancel()
	_, errFlood := timeRequests(flooding, batchInterval, func() error { return f.publish(batch) })
	total := f.sent + 1
	f.last.Store(int64(f.sent))
	close(f.over)
	// A listener may lose the last one too, so more follow until all have left.
	trickling, stop := context.WithCancel(ctx)
	go func() { _ = readers.Wait(); stop() }()
	_, errTrickle := timeRequests(trickling, batchInterval, func() error { return f.publish(1) })
	peak, errPeak := proxy.peakMiB()
	if err := errors.Join(errFlood, errTrickle, readers.Wait(), errPeak); err != nil {
		return err
	}
	if got := kinds[0].seen[0].received; got != total {
		return fmt.Errorf("the listener that keeps up got %d of %d notifications", got, total)
	}

	var rows []string
	for _, kind := range kinds {
		var lost, told int
		for _, seen := range kind.seen {
			lost, told = lost+min(total-seen.received, 1), told+min(seen.told, 1)
		}
		rows = append(rows, fmt.Sprintf("| %s | %d | %d | %d |", kind.title, len(kind.seen), lost, told))
	}
	printTable([]string{"Listeners", "Count", "Lost notifications", "Were told, with 54000"}, rows)
	printTable([]string{"Flood", "`max_total_lag`", "Peak resident memory", "Ratio", "Target"},
		[]string{fmt.Sprintf("| %d MiB in %v | %d MiB | %.0f MiB | %.2f | below 2 |", total*floodPayload>>20, length, boundMiB, peak, peak/boundMiB)})
	return nil
}
