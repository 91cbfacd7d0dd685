package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
)

type queryCase struct {
	clients   int
	mode      string
	tls       bool // between pgbench and the pooler
	reconnect bool // for every transaction
}

func (c queryCase) String() string {
	title := fmt.Sprintf("%d clients, %s", c.clients, c.mode)
	if c.tls {
		title += ", TLS"
	}
	if c.reconnect {
		title += ", a connection each time"
	}
	return title
}

func queryCases() (cases []queryCase) {
	for _, tls := range []bool{false, true} {
		for _, clients := range []int{1, 16, 1000} {
			for _, mode := range []string{"simple", "extended", "prepared"} {
				cases = append(cases, queryCase{clients: clients, mode: mode, tls: tls})
			}
		}
		cases = append(cases, queryCase{clients: 16, mode: "simple", tls: tls, reconnect: true})
	}
	return cases
}

type querySample struct{ perSecond, cpuMicroseconds float64 }

func (s querySample) rate() float64 { return s.perSecond }
func (s querySample) cpu() float64  { return s.cpuMicroseconds }

func queries(ctx context.Context, l *lab) error {
	if _, err := l.pgbench(ctx, l.postgres.DSN("postgres"), "-i", "-s", "5"); err != nil {
		return err
	}
	certificate, key, err := l.writeCertificate()
	if err != nil {
		return err
	}
	ours, err := l.startPgherald(ctx, "--client-tls-cert-file", certificate, "--client-tls-key-file", key)
	if err != nil {
		return err
	}
	defer ours.stop()
	theirs, version, prepares, err := l.startPgBouncer(ctx, 20, // as pgherald
		"client_tls_sslmode = allow", "client_tls_cert_file = "+certificate, "client_tls_key_file = "+key)
	if err != nil {
		return err
	}
	defer theirs.stop()

	lines := []string{"| pgbench -S | " + version + " tps | pgherald tps | Ratio | PgBouncer CPU | pgherald CPU | Ratio |", "|---|---|---|---|---|---|---|"}
	for _, c := range queryCases() {
		if !strings.Contains(c.String(), *match) {
			continue
		}
		contenders := []*pooler{ours, theirs}
		if c.mode == "prepared" && !prepares {
			contenders = contenders[:1]
		}
		samples, err := takeTurns(c.String(), contenders, func(p *pooler) (querySample, error) { return l.queryTurn(ctx, p, c) })
		if err != nil {
			return err
		}
		lines = append(lines, queryRow(c.String(), samples))
	}
	fmt.Println(strings.Join(lines, "\n"))
	return nil
}

// queryRow has blanks for PgBouncer if it took no turns.
func queryRow(title string, samples [][]querySample) string {
	cells := func(format string, of func(querySample) float64) string {
		if len(samples) == 1 {
			return fmt.Sprintf("| "+format+" |", median(samples[0], of))
		}
		ours, theirs := median(samples[0], of), median(samples[1], of)
		return fmt.Sprintf(format+" | "+format+" | %.2f", theirs, ours, ours/theirs)
	}
	return fmt.Sprintf("| %s | %s | %s |", title, cells("%.0f", querySample.rate), cells("%.1f µs", querySample.cpu))
}

func (l *lab) queryTurn(ctx context.Context, p *pooler, c queryCase) (querySample, error) {
	args := []string{"-n", "-S", "-M", c.mode, "-c", strconv.Itoa(c.clients), "-j", "2", "-T", strconv.Itoa(int(turn.Seconds()))}
	if c.reconnect {
		args = append(args, "-C")
	} else if c.clients > 100 {
		// Connecting takes seconds, and -T would count them.
		args = append(args[:len(args)-2], "-t", strconv.Itoa(15*int(turn.Seconds())))
	}
	parameters := "sslmode=disable"
	if c.tls {
		parameters = "sslmode=require"
	}
	return l.pgbenchTurn(ctx, p, args, parameters)
}

var pgbenchResult = regexp.MustCompile(`(?s)actually processed: (\d+).*tps = ([\d.]+)`)

// pgbenchTurn runs one pgbench for each set of connection parameters, all at once. It counts
// the pooler's processor time from before the clients connect until they have left.
func (l *lab) pgbenchTurn(ctx context.Context, p *pooler, args []string, parameters ...string) (sample querySample, err error) {
	before, err := p.cpu()
	if err != nil {
		return sample, err
	}
	outputs := make([]string, len(parameters))
	var group errgroup.Group
	for i := range parameters {
		group.Go(func() (err error) {
			outputs[i], err = l.pgbench(ctx, dsn(p.port, parameters[i]), args...)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return sample, err
	}
	var total float64
	for _, output := range outputs {
		result := pgbenchResult.FindStringSubmatch(output)
		if result == nil {
			return sample, fmt.Errorf("no result in %q", output)
		}
		count, _ := strconv.ParseFloat(result[1], 64) // the pattern has only digits
		perSecond, _ := strconv.ParseFloat(result[2], 64)
		total, sample.perSecond = total+count, sample.perSecond+perSecond
	}
	after, err := p.cpu()
	sample.cpuMicroseconds = float64((after - before).Microseconds()) / total
	return sample, err
}

func (l *lab) pgbench(ctx context.Context, dsn string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(l.postgres.Bin, "pgbench"), append(slices.Clip(args), dsn)...)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	output, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("pgbench: %w\n%s", err, output)
	}
	return string(output), nil
}
