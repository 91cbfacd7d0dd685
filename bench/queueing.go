package main

import (
	"context"
	"fmt"
	"strings"
)

const (
	// queueing is how many clients share the pool of the habits when the longest wait is measured.
	queueing = 1000
)

// compareWaits shows what it costs the others that a backend prefers clients with its settings.
// PgBouncer serves them in the order of their arrival.
func (l *lab) compareWaits(ctx context.Context) error {
	var samples [][]waits
	version, err := l.withPoolers(ctx, habit{}, func(contenders []*pooler) (err error) {
		contenders = []*pooler{contenders[byDefault], contenders[peer]}
		samples, err = takeTurns("longest wait", contenders, func(p *pooler) (waits, error) { return waitTurn(ctx, p.port) })
		return err
	})
	if err != nil {
		return err
	}
	row := func(measure string, of func(waits) float64) string {
		ours, theirs := median(samples[0], of), median(samples[1], of)
		return fmt.Sprintf("| %s | %.1f ms | %.1f ms | %.2f |", measure, theirs, ours, ours/theirs)
	}
	printTable([]string{fmt.Sprintf("%d clients of two services on a pool of %d", queueing, habitPool), version, "pgherald", "Ratio"},
		[]string{row("Median wait", waits.median), row("p99", waits.p99), row("Longest wait", waits.longest)})
	return nil
}

func waitTurn(ctx context.Context, port int) (waits, error) {
	sql := strings.Replace(read, ":aid", "1", 1)
	var clients crowd
	defer clients.close()
	for i := range queueing {
		if _, err := clients.join(ctx, port, 1, sql, "application_name", fmt.Sprint("service", i%2)); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, *turn)
	defer cancel()
	return timeRequests(ctx, 0, running(sql, clients)...)
}
