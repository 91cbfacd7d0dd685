package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/internal/localpg"
)

// scramRole must give its password, which is its name.
const scramRole = "app"

// lab is a Postgres and the binary under test.
type lab struct {
	postgres *localpg.Server
	dir      string // readable by all, since PgBouncer does not run as root
	binary   string
}

func inLab(ctx context.Context, benchmark func(context.Context, *lab) error) (err error) {
	l := &lab{}
	if l.dir, err = os.MkdirTemp("", "pgherald-bench-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(l.dir)) }()
	progress("building pgherald and starting Postgres")
	l.binary, err = throwaway.Build(ctx, l.dir)
	if err != nil {
		return err
	}
	l.postgres, err = localpg.Start(ctx, localpg.Options{
		Settings: map[string]string{"max_connections": "2100", "shared_buffers": "256MB"},
		HBA:      "local all,replication all trust\nhost replication all 127.0.0.1/32 trust\nhost all " + scramRole + " 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n",
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.postgres.Close()) }()
	if err := os.Chmod(l.dir, 0o755); err != nil {
		return err
	}
	if err := l.exec(ctx, "CREATE ROLE "+scramRole+" LOGIN PASSWORD '"+scramRole+"' IN ROLE pg_read_all_data"); err != nil {
		return err
	}
	return benchmark(ctx, l)
}

// exec runs SQL straight on Postgres.
func (l *lab) exec(ctx context.Context, sql string) error {
	c, err := dial(ctx, l.postgres.Port)
	if err != nil {
		return err
	}
	return errors.Join(c.exec(sql), c.Close())
}

// pooler is a running process.
type pooler struct {
	port int
	cmd  *exec.Cmd
}

func (l *lab) startPgherald(ctx context.Context, flags ...string) (*pooler, error) {
	return l.startPgheraldWith(ctx, nil, flags...)
}

func (l *lab) startPgheraldWith(ctx context.Context, environment []string, flags ...string) (*pooler, error) {
	return start(ctx, func(port int) (*exec.Cmd, error) {
		cmd := exec.CommandContext(ctx, l.binary, append([]string{"serve", "--upstream", l.postgres.DSN("postgres"),
			"--listen", address(port), "--auth", "trust", "--log-level", "warn"}, flags...)...)
		cmd.Env = append(os.Environ(), environment...)
		return cmd, nil
	})
}

func address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func dsn(port int, parameters string) string {
	return "postgres://postgres@" + address(port) + "/postgres?" + parameters
}

func start(ctx context.Context, command func(port int) (*exec.Cmd, error)) (*pooler, error) {
	probe, err := net.Listen("tcp", address(0))
	if err != nil {
		return nil, err
	}
	p := &pooler{port: probe.Addr().(*net.TCPAddr).Port}
	if err := probe.Close(); err != nil {
		return nil, err
	}
	if p.cmd, err = command(p.port); err != nil {
		return nil, err
	}
	// As a service has: Linux shares the processors by session, which changes how much each wake-up finds to do.
	p.cmd.SysProcAttr, p.cmd.Stderr = &syscall.SysProcAttr{Setsid: true}, os.Stderr
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		c, err := new(net.Dialer).DialContext(ctx, "tcp", address(p.port))
		if err == nil {
			return p, c.Close()
		}
		if time.Now().After(deadline) {
			p.stop()
			return nil, fmt.Errorf("%s did not start: %w", p.cmd.Path, err)
		}
	}
}

func (p *pooler) stop() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait() // reports the signal
}

// cpu returns the processor time of all its threads.
func (p *pooler) cpu() (total time.Duration, err error) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.cmd.Process.Pid))
	if len(threads) == 0 {
		return 0, errors.Join(err, errors.New("no schedstat under /proc"))
	}
	for _, path := range threads {
		nanoseconds, err := field(path, 0)
		if err != nil {
			return 0, err
		}
		total += time.Duration(nanoseconds)
	}
	return total, nil
}

func (p *pooler) residentBytes() (int, error) {
	pages, err := field(fmt.Sprintf("/proc/%d/statm", p.cmd.Process.Pid), 1)
	return pages * os.Getpagesize(), err
}

// peakMiB returns the most memory that it has had resident.
func (p *pooler) peakMiB() (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	if err != nil {
		return 0, err
	}
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes float64
	_, err = fmt.Sscan(peak, &kibibytes)
	return kibibytes / 1024, err
}

func field(path string, index int) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.Fields(string(text))[index])
}
