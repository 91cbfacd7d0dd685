package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"
)

const (
	catalogTables  = 10000
	catalogClients = 16

	functionWithEffect = `CREATE OR REPLACE FUNCTION set_tenant(tenant text) RETURNS text LANGUAGE sql
		AS $$SELECT set_config('app.tenant', tenant, false)$$`
)

func catalog(ctx context.Context, l *lab) error {
	if strings.Contains("tables", *match) {
		if err := manyTables(ctx, l); err != nil {
			return fmt.Errorf("tables: %w", err)
		}
	}
	if strings.Contains("statements", *match) {
		if err := hugeStatements(ctx, l); err != nil {
			return fmt.Errorf("statements: %w", err)
		}
	}
	return nil
}

// manyTables shows what it costs clients that pgherald keeps reading a large catalog.
func manyTables(ctx context.Context, l *lab) error {
	progress("creating %d tables", catalogTables)
	var setUp crowd
	defer setUp.close()
	if _, err := setUp.join(ctx, l.postgres.Port, 1, fmt.Sprintf(`DO $$BEGIN FOR i IN 1..%d LOOP
		EXECUTE format('CREATE TABLE table_%%s (id int)', i); END LOOP; END$$; ANALYZE pg_class, pg_depend; %s`, catalogTables, functionWithEffect)); err != nil {
		return err
	}
	// With fewer backends than clients they change hands, which costs most while the catalog is in doubt.
	proxy, err := l.startPgherald(ctx, "--pool-size", fmt.Sprint(catalogClients/2))
	if err != nil {
		return err
	}
	defer proxy.stop()
	var rows []string
	for _, c := range []struct{ title, ddl string }{
		{"No DDL", ""},
		{"A table is created and dropped every 100 ms", "CREATE TABLE passing (id int); DROP TABLE passing"},
		{"The function is replaced every 100 ms", functionWithEffect},
	} {
		samples, err := takeTurns(c.title, []int{proxy.port, l.postgres.Port}, func(port int) (waits, error) { return catalogTurn(ctx, port, c.ddl) })
		if err != nil {
			return err
		}
		cells := func(of func(waits) float64, allowance float64) string {
			direct := median(samples[1], of)
			return fmt.Sprintf("%.2f ms | %.2f ms | %.1f ms", direct, median(samples[0], of), 3*direct+allowance)
		}
		rows = append(rows, fmt.Sprintf("| %s | %s | %s |", c.title, cells(waits.median, 5), cells(waits.p99, 25)))
	}
	printTable([]string{fmt.Sprintf("`SELECT 1` beside %d tables", catalogTables), "Median on Postgres", "Through pgherald", "Target", "p99 on Postgres", "Through pgherald", "Target"}, rows)
	return nil
}

func catalogTurn(ctx context.Context, port int, ddl string) (waits, error) {
	var all crowd
	defer all.close()
	clients, err := all.join(ctx, port, catalogClients+1, "SELECT 1")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, *turn)
	defer cancel()
	var migration errgroup.Group
	if ddl != "" {
		migration.Go(func() error {
			_, err := timeRequests(ctx, 100*time.Millisecond, running(ddl, clients[:1])...)
			return err
		})
	}
	result, err := timeRequests(ctx, 5*time.Millisecond, running("SELECT 1", clients[1:])...)
	return result, errors.Join(err, migration.Wait())
}

// hugeStatements has clients try to prepare far more text than the process may keep.
func hugeStatements(ctx context.Context, l *lab) error {
	const each = 60_000_000
	proxy, err := l.startPgherald(ctx)
	if err != nil {
		return err
	}
	defer proxy.stop()
	progress("statements: %d clients prepare %d MB each", catalogClients, each/1_000_000)
	conns := make([]*pgconn.PgConn, catalogClients+1)
	for i := range conns {
		if conns[i], err = pgconn.Connect(ctx, dsn(proxy.port, "sslmode=disable")); err != nil {
			return err
		}
		defer func() { _ = conns[i].Close(ctx) }()
	}
	accepted := make([]int, catalogClients)
	var group errgroup.Group
	for i := range accepted {
		group.Go(func() (err error) {
			accepted[i], err = prepareUpTo(ctx, conns[i], i, each)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	var total, refused int
	for _, bytes := range accepted {
		if total += bytes; bytes < each {
			refused++
		}
	}
	if refused == 0 {
		return errors.New("no client was refused")
	}
	other := conns[catalogClients]
	if _, err := other.Prepare(ctx, "small", "SELECT 1 -- "+strings.Repeat("x", 1000), nil); err != nil {
		return fmt.Errorf("another client's small statement: %w", err)
	}
	if result := other.ExecPrepared(ctx, "small", nil, nil, nil).Read(); result.Err != nil || len(result.Rows) != 1 {
		return errors.Join(errors.New("another client's small statement gave no row"), result.Err)
	}
	peak, err := proxy.peakMiB()
	if err != nil {
		return err
	}
	printTable([]string{"Prepared statements", "Accepted", "Clients refused with 54000", "Peak resident memory", "Another client's small one"},
		[]string{fmt.Sprintf("| %d clients try %d MB each | %d MiB | %d | %.0f MiB | works |", catalogClients, each/1_000_000, total>>20, refused, peak)})
	return nil
}

// prepareUpTo answers each 54000 with a shorter statement, so that no room is left for others.
func prepareUpTo(ctx context.Context, conn *pgconn.PgConn, id, wanted int) (accepted int, err error) {
	for size := 1_000_000; accepted < wanted && size >= 100; {
		name := fmt.Sprintf("s_%d_%d", id, accepted)
		head := "SELECT 1 AS " + name + " -- "
		switch _, err := conn.Prepare(ctx, name, head+strings.Repeat("x", size-len(head)), nil); {
		case err == nil:
			accepted += size
		case isLimitExceeded(err):
			size /= 10
		default:
			return accepted, err
		}
	}
	return accepted, nil
}
