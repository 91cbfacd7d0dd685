package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	habitClients = 16
	habitPool    = 8
	// queueing is how many clients share that pool when the longest wait is measured.
	queueing = 1000

	variables = "\\set aid random(1, 100000)\n\\set tenant random(1, 200)\n"
	read      = "SELECT abalance FROM pgbench_accounts WHERE aid = :aid;\n"
)

// habit is what an application sends for one request, as a pgbench script.
type habit struct {
	name, script string
	option       string // of pgbench
	services     int    // how many values of application_name share the clients, if several
	// A habit for which a pooler is configured does not count towards the mean.
	flags, pgbouncerLines []string
}

const preparing = "--protocol=prepared"

var habits = []habit{
	{name: "simple", script: read},
	{name: "extended", script: read, option: "--protocol=extended"},
	{name: "prepared", script: read, option: preparing},
	{name: "transaction", script: "BEGIN;\n" + read + "COMMIT;"},
	{name: "four-services", script: read, services: 4},
	{name: "tenant-local", script: "BEGIN;\nSELECT set_config('app.tenant', '' || :tenant, true);\n" + read + "COMMIT;"},
	{name: "tenant-session", script: "SELECT set_config('app.tenant', '' || :tenant, false);\n" + read + read},
	{name: "search-path", script: "SET search_path TO tenant_:tenant, public;\n" + read + read},
	{name: "timeout", script: "SET statement_timeout = 5000;\n" + read + "RESET statement_timeout;"},
	{name: "set-role", script: "SET ROLE pg_read_all_data;\n" + read + "RESET ROLE;"},
	{name: "reset-on-release", script: read + `SELECT pg_advisory_unlock_all() \; CLOSE ALL \; UNLISTEN * \; RESET ALL;`},
	{name: "discard-all", script: read + "DISCARD ALL;"},
	{name: "session-lock", script: "SELECT pg_try_advisory_lock(:aid);\n" + read + "SELECT pg_advisory_unlock_all();"},
	{name: "listen-and-query", script: "LISTEN quiet;\n" + read + read + read},
	{name: "connect", script: read, option: "--connect"},
	{name: "connect-and-set", script: "SET TIME ZONE 'UTC';\nSET client_min_messages TO warning;\nSET intervalstyle = iso_8601;\n" + read, option: "--connect"},
	{name: "thousand-rows", script: "SELECT * FROM pgbench_accounts WHERE aid BETWEEN :tenant AND :tenant + 999;"},

	{name: "extended, with `--cache-unnamed-statements`", script: read, option: "--protocol=extended", flags: []string{"--cache-unnamed-statements"}},
	{name: "simple, with `--isolation strict` and `server_reset_query_always = 1`", script: read,
		flags: []string{"--isolation", "strict"}, pgbouncerLines: []string{"server_reset_query_always = 1"}},
}

func compareHabits(ctx context.Context, l *lab) error {
	if _, err := l.pgbench(ctx, l.postgres.DSN("postgres"), "-i"); err != nil {
		return err
	}
	var version string
	var plain, configured []string
	var logRate, logCPU, compared float64
	for _, h := range habits {
		if !strings.Contains(h.name, *match) {
			continue
		}
		var samples [][]querySample
		var err error
		version, err = l.withPoolers(ctx, h, func(contenders []*pooler) (err error) {
			samples, err = takeTurns(h.name, contenders, func(p *pooler) (querySample, error) { return l.habitTurn(ctx, p, h) })
			return err
		})
		if err != nil {
			return err
		}
		if h.flags != nil {
			configured = append(configured, queryRow(h.name, samples))
			continue
		}
		plain = append(plain, queryRow(h.name, samples))
		if len(samples) == 2 {
			logRate += math.Log(median(samples[0], querySample.rate) / median(samples[1], querySample.rate))
			logCPU += math.Log(median(samples[0], querySample.cpu) / median(samples[1], querySample.cpu))
			compared++
		}
	}
	if compared > 0 {
		plain = append(plain, fmt.Sprintf("| **Geometric mean of %.0f** | | | **%.2f** | | | **%.2f** |", compared, math.Exp(logRate/compared), math.Exp(logCPU/compared)))
	}
	if version != "" {
		printTable([]string{"Habit", version + " requests/s", "pgherald requests/s", "Ratio", "PgBouncer CPU", "pgherald CPU", "Ratio"}, append(plain, configured...))
	}
	if !strings.Contains("longest wait", *match) {
		return nil
	}
	return l.compareWaits(ctx)
}

// withPoolers starts pgherald, and PgBouncer if it can run the habit, and returns PgBouncer's version.
// Each habit gets new ones, since PgBouncer's backends keep the settings of the one before.
func (l *lab) withPoolers(ctx context.Context, h habit, use func([]*pooler) error) (string, error) {
	ours, err := l.startPgherald(ctx, append([]string{"--pool-size", strconv.Itoa(habitPool)}, h.flags...)...)
	if err != nil {
		return "", err
	}
	defer ours.stop()
	theirs, version, prepares, err := l.startPgBouncer(ctx, habitPool, h.pgbouncerLines...)
	if err != nil {
		return "", err
	}
	defer theirs.stop()
	contenders := []*pooler{ours, theirs}
	if h.option == preparing && !prepares {
		contenders = contenders[:1]
	}
	return version, use(contenders)
}

func (l *lab) habitTurn(ctx context.Context, p *pooler, h habit) (querySample, error) {
	script := filepath.Join(l.dir, "habit.sql")
	if err := os.WriteFile(script, []byte(variables+h.script+"\n"), 0o644); err != nil {
		return querySample{}, err
	}
	services := make([]string, max(h.services, 1))
	for i := range services {
		services[i] = fmt.Sprintf("sslmode=disable&application_name=service%d", i)
	}
	args := []string{"-n", "-f", script, "-c", strconv.Itoa(habitClients / len(services)), "-T", strconv.Itoa(int(turn.Seconds()))}
	if h.option != "" {
		args = append(args, h.option)
	}
	return l.pgbenchTurn(ctx, p, args, services...)
}

// compareWaits shows what it costs the others that a backend prefers clients with its settings.
// PgBouncer serves them in the order of their arrival.
func (l *lab) compareWaits(ctx context.Context) error {
	var samples [][]waits
	version, err := l.withPoolers(ctx, habit{}, func(contenders []*pooler) (err error) {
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
