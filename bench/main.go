// Bench runs pgherald beside its peers on a throwaway Postgres. Contenders take
// turns, and the medians and their ratios are printed. It needs Linux, pgbench
// and PgBouncer.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"time"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
)

var (
	only      = flag.String("only", "fanout,flood,queries,habits,catalog,standbys,gateway,jobs,channels,streams,outbox", "the benchmarks to run")
	rounds    = flag.Int("rounds", 5, "turns for each contender")
	turn      = flag.Duration("turn", 2*time.Second, "length of a timed turn, in whole seconds")
	match     = flag.String("match", "", "run only the cases of fanout, flood, queries, habits and catalog whose title contains this; for habits it is a regular expression")
	plotPath  = flag.String("plot", "../docs/notify-latency.svg", "where to draw NOTIFY's latency; empty for nowhere")
	pgbouncer = flag.String("pgbouncer", "", "the PgBouncer program (default: the one on PATH or in /usr/sbin)")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if *rounds < 1 || *turn < time.Second {
		return errors.New("-rounds must be at least 1 and -turn at least 1s")
	}
	all := throwaway.Benchmarks{"fleet-audience": fleetAudience}
	for name, measure := range map[string]func(context.Context, *lab) error{
		"fanout": fanOut, "queries": queries, "flood": floods, "habits": compareHabits,
		"catalog": catalog, "standbys": standbys, "gateway": gateways,
	} {
		all[name] = func(ctx context.Context) error { return inLab(ctx, measure) }
	}
	for _, program := range []string{"jobs", "channels", "streams", "outbox"} {
		all[program] = func(ctx context.Context) error {
			cmd := exec.CommandContext(ctx, "go", "run", "./"+program)
			cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
			return cmd.Run()
		}
	}
	return all.Run(ctx, *only)
}

func progress(format string, args ...any) { fmt.Fprintf(os.Stderr, "  "+format+"\n", args...) }

// takeTurns returns each contender's samples.
func takeTurns[C, S any](title string, contenders []C, measure func(C) (S, error)) ([][]S, error) {
	samples := make([][]S, len(contenders))
	for round := range *rounds {
		progress("%s: round %d of %d", title, round+1, *rounds)
		for side, contender := range contenders {
			sample, err := measure(contender)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", title, err)
			}
			samples[side] = append(samples[side], sample)
		}
	}
	return samples, nil
}

func median[T any](samples []T, of func(T) float64) float64 {
	values := make([]float64, len(samples))
	for i, sample := range samples {
		values[i] = of(sample)
	}
	return throwaway.Median(values)
}

// printTable prints Markdown, with all columns but the first aligned to the right.
func printTable(headings, rows []string) {
	fmt.Printf("| %s |\n|---|%s\n%s\n\n", strings.Join(headings, " | "), strings.Repeat("--:|", len(headings)-1), strings.Join(rows, "\n"))
}
