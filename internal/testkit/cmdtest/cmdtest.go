// Package cmdtest runs the pgherald binary as a process, for end-to-end tests.
// A data race or a panic in the process fails the test, and a failed test shows the process's log.
package cmdtest

import (
	"bytes"
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// Process is a running pgherald. It is killed when its test ends.
type Process struct {
	PID int
	// The addresses in use; empty for a port that was not asked for, and after Launch.
	Addr, HTTPAddr, GRPCAddr, EventsAddr string

	t       testing.TB
	process *os.Process
	output  output
	exited  chan struct{}
	exit    error // valid once exited is closed
}

// Serve starts `serve` and waits until it is ready. Unless args say otherwise, it trusts every role on a free port.
func Serve(t testing.TB, upstream string, args ...string) *Process {
	t.Helper()
	return Start(t, serveArgs(upstream, args)...)
}

// ServeWithFiles is Serve under a limit on open files.
func ServeWithFiles(t testing.TB, files int, upstream string, args ...string) *Process {
	t.Helper()
	cmd := Command(context.Background(), t, serveArgs(upstream, args)...)
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -n "$0" && exec "$@"`, strconv.Itoa(files)}, cmd.Args...)
	cmd.Env = append(cmd.Environ(), "GOMAXPROCS=2") // each event loop takes descriptors
	p := LaunchCommand(t, cmd)
	p.AwaitReady()
	return p
}

func serveArgs(upstream string, args []string) []string {
	// Of two equal flags the later one counts, except for a list such as --listen.
	defaults := []string{"serve", "--upstream", upstream, "--auth", "trust"}
	if !slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "--listen") }) {
		defaults = append(defaults, "--listen", "127.0.0.1:0")
	}
	return append(defaults, args...)
}

// Start runs serve, gateway or dev, and waits until it is ready.
func Start(t testing.TB, args ...string) *Process {
	t.Helper()
	p := Launch(t, args...)
	p.AwaitReady()
	return p
}

// Launch runs any subcommand without waiting for it.
func Launch(t testing.TB, args ...string) *Process {
	t.Helper()
	return LaunchCommand(t, Command(context.Background(), t, args...))
}

// LaunchCommand is Launch for a command whose environment or directory the test has changed.
func LaunchCommand(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, exited: make(chan struct{})}
	p.output.grown = make(chan struct{})
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p.process, p.PID = cmd.Process, cmd.Process.Pid
	go func() {
		defer close(p.exited)
		p.exit = cmd.Wait()
	}()
	t.Cleanup(func() {
		p.Kill()
		log := p.Log()
		if at := crash.FindStringIndex(log); at != nil {
			t.Errorf("pgherald crashed or raced:\n%.8000s", log[at[0]:])
		} else if t.Failed() {
			t.Logf("the end of the log of %s:\n%s", cmd.Args[1:], log[max(0, len(log)-8000):])
		}
	})
	return p
}

// Run runs a subcommand to its end. The error is that of exec.Cmd.Run.
func Run(t testing.TB, args ...string) (stdout, stderr string, err error) {
	t.Helper()
	Binary(t) // building does not count against the time limit
	ctx, cancel := context.WithTimeout(context.Background(), pgtest.Patience)
	defer cancel()
	var out, log strings.Builder
	cmd := Command(ctx, t, args...)
	cmd.Stdout, cmd.Stderr = &out, &log
	err = cmd.Run()
	if crash.MatchString(log.String()) {
		t.Errorf("pgherald crashed or raced:\n%s", &log)
	}
	return out.String(), log.String(), err
}

// Command prepares the binary, in an environment without the developer's own Postgres and pgherald settings.
func Command(ctx context.Context, t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(ctx, Binary(t), args...)
	cmd.SysProcAttr = dieWithParent()
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return strings.HasPrefix(name, "PG") && name != localpg.BinVariable && name != "PGHERALD_PORTABLE_IO"
	})
	// The race detector otherwise sleeps for a second at exit.
	cmd.Env = append(cmd.Env, "GORACE=atexit_sleep_ms=0")
	return cmd
}

var (
	crash        = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )`)
	readyLine    = regexp.MustCompile(`msg=ready .*`)
	readyAddress = regexp.MustCompile(` (listen|http|grpc|events)=(\S+)`)
)

// AwaitReady waits for the line that gives the addresses, and takes them from it.
func (p *Process) AwaitReady() {
	p.t.Helper()
	p.AwaitLog("msg=ready ")
	fields := map[string]*string{"listen": &p.Addr, "http": &p.HTTPAddr, "grpc": &p.GRPCAddr, "events": &p.EventsAddr}
	for _, match := range readyAddress.FindAllStringSubmatch(readyLine.FindString(p.Log()), -1) {
		*fields[match[1]] = match[2]
	}
}

// DSN connects through the process to database as the role postgres.
func (p *Process) DSN(database string) string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", p.Addr, url.PathEscape(database))
}

// Log returns the whole lines written so far to standard output and standard error.
func (p *Process) Log() string {
	text, _ := p.output.lines()
	return text
}

// AwaitLog waits until Log contains text.
func (p *Process) AwaitLog(text string) {
	p.t.Helper()
	p.AwaitLogCount(text, 1)
}

// AwaitLogCount waits until Log contains text count times.
func (p *Process) AwaitLogCount(text string, count int) {
	p.t.Helper()
	deadline := time.After(pgtest.Patience)
	for {
		log, grown := p.output.lines()
		if strings.Count(log, text) >= count {
			return
		}
		select {
		case <-grown:
		case <-p.exited:
			if strings.Count(p.Log(), text) < count {
				p.t.Fatalf("pgherald exited (%v) without logging %q", p.exit, text)
			}
		case <-deadline:
			p.t.Fatalf("pgherald did not log %q", text)
		}
	}
}

// Signal sends a signal to the process.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if err := p.process.Signal(signal); err != nil {
		p.t.Fatalf("send %v: %v", signal, err)
	}
}

// Stop sends SIGTERM and returns what Wait does.
func (p *Process) Stop() error {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Kill ends the process at once, as a crash would.
func (p *Process) Kill() {
	_ = p.process.Kill() // fails only if it has exited already
	<-p.exited
}

// Wait waits for the process to exit, and returns nil if its status was 0.
func (p *Process) Wait() error {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(pgtest.Patience):
		p.t.Fatal("pgherald did not exit")
	}
	return p.exit
}

// output collects what the process writes.
type output struct {
	mu    sync.Mutex
	text  bytes.Buffer
	grown chan struct{} // closed and replaced at each write
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	close(o.grown)
	o.grown = make(chan struct{})
	return o.text.Write(p)
}

func (o *output) lines() (string, <-chan struct{}) {
	o.mu.Lock()
	defer o.mu.Unlock()
	text := o.text.Bytes()
	return string(text[:bytes.LastIndexByte(text, '\n')+1]), o.grown
}
