// Package localpg runs a throwaway Postgres from the binaries installed on this
// machine, for `pgherald dev` and for the tests. The server listens on loopback
// only, trusts every role, and its files are removed when it is closed.
package localpg

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// Options adjust a server. The zero value is ready to use.
type Options struct {
	// Settings are postgresql.conf parameters, applied over the defaults.
	Settings map[string]string
	// HBA replaces pg_hba.conf. The role postgres must still get in over the Unix socket.
	HBA string
	// Files are written into the data directory for the server alone to read, such as server.key.
	Files map[string][]byte
	// StandbyOf makes the server a streaming standby of another.
	StandbyOf *Server
}

// Server is one cluster. Its methods are not safe for concurrent use.
type Server struct {
	Port int    // on 127.0.0.1
	Dir  string // holds the Unix socket, the log and the data directory
	Bin  string // the directory of the Postgres programs

	account  *syscall.Credential // nil unless we are root, as whom Postgres refuses to run
	settings map[string]string
	process  *os.Process
	exited   chan struct{}
}

// Start creates a cluster and returns once it accepts connections.
func Start(ctx context.Context, options Options) (*Server, error) {
	bin, err := FindBin()
	if err != nil {
		return nil, err
	}
	s := &Server{Bin: bin, settings: options.Settings}
	if s.account, err = unprivilegedAccount(); err != nil {
		return nil, err
	}
	if s.Dir, err = os.MkdirTemp("", "pgherald-"); err != nil {
		return nil, err
	}
	if err = s.create(ctx, options); err == nil {
		err = s.startOnFreePort(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Addr is the server's TCP address.
func (s *Server) Addr() string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(s.Port)) }

// DSN connects to database as the superuser postgres.
func (s *Server) DSN(database string) string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", s.Addr(), database)
}

// Log returns what the server has logged so far.
func (s *Server) Log() string {
	text, _ := os.ReadFile(s.logPath()) // a server that never ran has no log
	return string(text)
}

// Stop shuts the server down in fast mode and keeps its files.
func (s *Server) Stop() { s.signalAndWait(syscall.SIGINT) }

// Crash stops the server without a checkpoint, so that the next start runs recovery.
func (s *Server) Crash() { s.signalAndWait(syscall.SIGQUIT) }

// Close stops the server and removes its files.
func (s *Server) Close() error {
	s.Crash()
	return os.RemoveAll(s.Dir)
}

// Restart stops the server if it runs, and starts it on the same port.
func (s *Server) Restart(ctx context.Context) error {
	s.Stop()
	log, err := os.OpenFile(s.logPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	args := []string{"-D", s.dataDir(), "-p", strconv.Itoa(s.Port), "-k", s.Dir,
		"-c", "listen_addresses=127.0.0.1", "-c", "wal_level=logical", "-c", "max_prepared_transactions=10"}
	for name, value := range s.settings {
		args = append(args, "-c", name+"="+value)
	}
	cmd := s.command(context.WithoutCancel(ctx), "postgres", args...)
	cmd.Stdout, cmd.Stderr = log, log
	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		// The parent-death signal follows the thread that forked, so that thread must stay.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // the log has the cause
		}
	}()
	if err := <-started; err != nil {
		return fmt.Errorf("start postgres: %w", err)
	}
	s.process, s.exited = cmd.Process, exited
	return s.awaitReady(ctx)
}

func (s *Server) create(ctx context.Context, options Options) error {
	if err := s.own(s.Dir); err != nil {
		return err
	}
	cmd := s.command(ctx, "initdb", "-D", s.dataDir(), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
	if primary := options.StandbyOf; primary != nil {
		cmd = s.command(ctx, "pg_basebackup", "-D", s.dataDir(), "-d", primary.socketDSN(), "-R", "-c", "fast", "--no-sync")
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd.Path, err, output)
	}
	for name, content := range options.Files {
		if err := s.writeFile(name, content); err != nil {
			return err
		}
	}
	if options.HBA != "" {
		return s.writeFile("pg_hba.conf", []byte(options.HBA))
	}
	return nil
}

// FreePort returns an unused port of 127.0.0.1 below those that the kernel hands out,
// so that no other socket gets it while a server that restarts is away.
func FreePort() (port int, err error) {
	const first, count = 12000, 20000
	for range 20 {
		port = first + rand.IntN(count)
		var probe net.Listener
		if probe, err = net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(port))); err == nil {
			return port, probe.Close()
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}

// startOnFreePort retries because another process can take the port between the probe and the bind.
func (s *Server) startOnFreePort(ctx context.Context) (err error) {
	for range 3 {
		if s.Port, err = FreePort(); err != nil {
			return err
		}
		if err = s.Restart(ctx); err == nil || ctx.Err() != nil {
			return err
		}
	}
	return err
}

func (s *Server) awaitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for {
		conn, err := pgconn.Connect(ctx, s.socketDSN())
		if err == nil {
			return conn.Close(ctx)
		}
		select {
		case <-s.exited:
			return fmt.Errorf("postgres exited while starting:\n%s", s.Log())
		case <-ctx.Done():
			return fmt.Errorf("postgres did not become ready: %w", err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func (s *Server) signalAndWait(signal syscall.Signal) {
	if s.process == nil {
		return
	}
	_ = s.process.Signal(signal) // fails only if it has exited already
	<-s.exited
	s.process = nil
}

func (s *Server) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(s.Bin, program), args...)
	cmd.Dir = s.Dir
	// PG* variables of the caller must not steer this server.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "LC_ALL=C"}
	// A group of its own keeps Ctrl-C from reaching Postgres before the proxy has drained.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.account, Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	return cmd
}

func (s *Server) writeFile(name string, content []byte) error {
	path := filepath.Join(s.dataDir(), name)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		return err
	}
	return s.own(path)
}

func (s *Server) own(path string) error {
	if s.account == nil {
		return nil
	}
	return os.Chown(path, int(s.account.Uid), int(s.account.Gid))
}

func (s *Server) dataDir() string { return filepath.Join(s.Dir, "data") }
func (s *Server) logPath() string { return filepath.Join(s.Dir, "postgres.log") }

func (s *Server) socketDSN() string {
	return fmt.Sprintf("host='%s' port=%d user=postgres dbname=postgres sslmode=disable", s.Dir, s.Port)
}
