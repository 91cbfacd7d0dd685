package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The contenders of a habit, in order.
const (
	byDefault = iota
	standard
	peer
)

func compareHabits(ctx context.Context, l *lab) error {
	chosen, err := regexp.Compile(*match)
	if err != nil {
		return err
	}
	if _, err := l.pgbench(ctx, l.postgres.DSN("postgres"), "-i"); err != nil {
		return err
	}
	var version string
	var rows []string
	var logRates [peer]float64
	var compared float64
	for _, h := range slices.Concat(habits, workloads) {
		if !chosen.MatchString(h.name) {
			continue
		}
		var samples [][]querySample
		version, err = l.withPoolers(ctx, h, func(contenders []*pooler) (err error) {
			samples, err = takeTurns(h.name, contenders, func(p *pooler) (querySample, error) { return l.habitTurn(ctx, p, h) })
			return err
		})
		if err != nil {
			return err
		}
		rows = append(rows, habitRow(h.name, samples))
		if len(samples) > peer && slices.ContainsFunc(habits, func(other habit) bool { return other.name == h.name }) {
			compared++
			for side := range logRates {
				logRates[side] += math.Log(ratio(samples[side], samples[peer], querySample.rate))
			}
		}
	}
	if compared > 1 {
		rows = append(rows, fmt.Sprintf("| **Geometric mean of %.0f habits** | | **%.2f** | **%.2f** | |",
			compared, math.Exp(logRates[byDefault]/compared), math.Exp(logRates[standard]/compared)))
	}
	if version != "" {
		printTable([]string{"Habit", version + ", per second", "Default", "`standard`", "Default, ratio of CPU"}, rows)
	}
	if !chosen.MatchString("longest wait") {
		return nil
	}
	return l.compareWaits(ctx)
}

// ratio returns the median of the rounds' ratios, which a drift of the machine's speed leaves alone.
func ratio(ours, theirs []querySample, of func(querySample) float64) float64 {
	ratios := make([]float64, len(ours))
	for round := range ratios {
		ratios[round] = of(ours[round]) / of(theirs[round])
	}
	return median(ratios, func(r float64) float64 { return r })
}

func habitRow(name string, samples [][]querySample) string {
	if len(samples) <= peer {
		return fmt.Sprintf("| %s, against our `standard` | %.0f | %.2f | | |",
			name, median(samples[standard], querySample.rate), ratio(samples[byDefault], samples[standard], querySample.rate))
	}
	return fmt.Sprintf("| %s | %.0f | %.2f | %.2f | %.2f |", name, median(samples[peer], querySample.rate),
		ratio(samples[byDefault], samples[peer], querySample.rate), ratio(samples[standard], samples[peer], querySample.rate),
		ratio(samples[byDefault], samples[peer], querySample.cpu))
}

// withPoolers starts pgherald under both isolations, and PgBouncer if it can run the habit, and returns PgBouncer's version.
// Each habit gets new ones, since PgBouncer's backends keep the settings of the one before.
func (l *lab) withPoolers(ctx context.Context, h habit, use func([]*pooler) error) (string, error) {
	if err := l.exec(ctx, h.schema); err != nil {
		return "", err
	}
	size, flags, lines := cmp.Or(h.pool, habitPool), h.flags, h.pgbouncerLines
	if h.option == connecting {
		flags = append(flags, "--auth", "scram", "--login-cache-ttl", "0")
		lines = append(lines, "auth_type = scram-sha-256", "auth_user = postgres")
	}
	var contenders []*pooler
	for _, isolation := range []string{byDefault: "strict", standard: "standard"} {
		ours, err := l.startPgheraldWith(ctx, h.environment, append([]string{"--pool-size", strconv.Itoa(size), "--isolation", isolation}, flags...)...)
		if err != nil {
			return "", err
		}
		defer ours.stop()
		contenders = append(contenders, ours)
	}
	theirs, version, prepares, err := l.startPgBouncer(ctx, size, lines...)
	if err != nil {
		return "", err
	}
	defer theirs.stop()
	if h.option != preparing || prepares {
		contenders = append(contenders, theirs)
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
		if h.option == connecting {
			services[i] += "&user=" + scramRole + "&password=" + scramRole
		}
	}
	clients := cmp.Or(h.clients, habitClients) / len(services)
	args := []string{"-n", "-f", script, "-c", strconv.Itoa(clients), "-T", strconv.Itoa(int(turn.Seconds()))}
	if h.requests > 0 {
		args = append(args[:len(args)-2], "-t", strconv.Itoa(h.requests*int(turn.Seconds())))
	}
	return l.pgbenchTurn(ctx, p, append(args, strings.Fields(h.option)...), services...)
}
