package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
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

func queries(ctx context.Context, l *lab) error {
	if _, err := l.pgbench(ctx, l.postgres.Port, false, "-i", "-s", "5"); err != nil {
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
	theirs, version, prepares, err := l.startPgBouncer(ctx, certificate, key)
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
		var samples [2][]querySample
		for round := range *rounds {
			progress("%v: round %d of %d", c, round+1, *rounds)
			for side, p := range contenders {
				sample, err := l.queryTurn(ctx, p, c)
				if err != nil {
					return fmt.Errorf("%v: %w", c, err)
				}
				samples[side] = append(samples[side], sample)
			}
		}
		cells := func(format string, of func(querySample) float64) string {
			if len(contenders) == 1 {
				return fmt.Sprintf("| "+format+" |", median(samples[0], of))
			}
			a, b := median(samples[0], of), median(samples[1], of)
			return fmt.Sprintf(format+" | "+format+" | %.2f", b, a, a/b)
		}
		lines = append(lines, fmt.Sprintf("| %v | %s | %s |", c,
			cells("%.0f", func(s querySample) float64 { return s.perSecond }), cells("%.1f µs", func(s querySample) float64 { return s.cpuMicroseconds })))
	}
	fmt.Println(strings.Join(lines, "\n"))
	return nil
}

var pgbenchResult = regexp.MustCompile(`(?s)actually processed: (\d+).*tps = ([\d.]+)`)

// queryTurn counts the pooler's processor time from before the clients connect until they have left.
func (l *lab) queryTurn(ctx context.Context, p *pooler, c queryCase) (querySample, error) {
	args := []string{"-n", "-S", "-M", c.mode, "-c", strconv.Itoa(c.clients), "-j", "2", "-T", strconv.Itoa(int(turn.Seconds()))}
	if c.reconnect {
		args = append(args, "-C")
	} else if c.clients > 100 {
		// Connecting takes seconds, and -T would count them.
		args = append(args[:len(args)-2], "-t", strconv.Itoa(15*int(turn.Seconds())))
	}
	before, err := p.cpu()
	if err != nil {
		return querySample{}, err
	}
	output, err := l.pgbench(ctx, p.port, c.tls, args...)
	result := pgbenchResult.FindStringSubmatch(output)
	if err != nil || result == nil {
		return querySample{}, fmt.Errorf("no result in %q: %w", output, err)
	}
	after, err := p.cpu()
	count, _ := strconv.ParseFloat(result[1], 64) // the pattern has only digits
	perSecond, _ := strconv.ParseFloat(result[2], 64)
	return querySample{perSecond, float64((after - before).Microseconds()) / count}, err
}

func (l *lab) pgbench(ctx context.Context, port int, tls bool, args ...string) (string, error) {
	mode := "disable"
	if tls {
		mode = "require"
	}
	dsn := fmt.Sprintf("postgres://postgres@%s/postgres?sslmode=%s", address(port), mode)
	cmd := exec.CommandContext(ctx, filepath.Join(l.postgres.Bin, "pgbench"), append(args, dsn)...)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	output, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("pgbench: %w\n%s", err, output)
	}
	return string(output), nil
}
