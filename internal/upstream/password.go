package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// passwordLife is well within the 15 minutes for which a token of RDS is valid.
	passwordLife = 5 * time.Minute
	// commandPause is the least time between two runs, so that a crowd of refusals shares one.
	commandPause   = time.Second
	commandTimeout = 30 * time.Second
	maxPassword    = 65535 // Postgres reads no more
)

// passwordCommand gets the service role's password from a shell command.
type passwordCommand struct {
	running chan struct{} // held by the one caller that may run the command

	mu    sync.Mutex
	state passwordState // guarded by mu
}

type passwordState struct {
	command  string // "" if the DSN's password applies
	password string
	refused  bool
	ran      time.Time
	err      error // of the latest run
}

// SetPasswordCommand has the service role log in with what a shell command prints. "" goes back to the DSN's password.
func (s *Server) SetPasswordCommand(command string) {
	s.password.change(func(state *passwordState) {
		if state.command != command {
			*state = passwordState{command: command}
		}
	})
}

func (p *passwordCommand) change(change func(*passwordState)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.state)
}

func (p *passwordCommand) load() passwordState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

func (s passwordState) isDue() bool {
	age := time.Since(s.ran)
	return s.command != "" && (age > passwordLife || age > commandPause && (s.refused || s.err != nil))
}

// get returns the password in force, which is ofDSN if there is no command.
func (p *passwordCommand) get(ctx context.Context, ofDSN string) (string, error) {
	if p.load().isDue() {
		if err := p.renew(ctx); err != nil {
			return "", err
		}
	}
	switch state := p.load(); {
	case state.command == "":
		return ofDSN, nil
	case state.err != nil && (state.password == "" || state.refused):
		return "", state.err
	default:
		return state.password, nil // it may outlast a command that fails for a while
	}
}

func (p *passwordCommand) renew(ctx context.Context) error {
	select {
	case p.running <- struct{}{}:
		defer func() { <-p.running }()
	case <-ctx.Done():
		return ctx.Err()
	}
	before := p.load()
	if !before.isDue() {
		return nil
	}
	password, err := runForPassword(ctx, before.command)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	p.change(func(state *passwordState) {
		switch {
		case state.command != before.command:
		case err != nil:
			state.ran, state.err = time.Now(), fmt.Errorf("upstream_password_command: %w", err)
		default:
			*state = passwordState{command: state.command, password: password, ran: time.Now()}
		}
	})
	return nil
}

// noteRefusal takes the outcome of a login of the service role, and reports whether another may fare better.
func (p *passwordCommand) noteRefusal(err error) (tryAgain bool) {
	if !IsRefusal(err) {
		return false
	}
	p.change(func(state *passwordState) {
		state.refused = true
		tryAgain = state.command != ""
	})
	return tryAgain
}

// IsRefusal tells Postgres's verdict on a login from a failure to get one. A wrong
// password is 28P01 only if Postgres stores it: LDAP, PAM and RADIUS give 28000.
func IsRefusal(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && strings.HasPrefix(refusal.Code, "28")
}

// runForPassword keeps the command and its output out of the error, which clients can be sent.
func runForPassword(ctx context.Context, command string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var output boundedOutput
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, os.Stderr, time.Second
	err := cmd.Run()
	password := strings.TrimRight(string(output), "\r\n")
	switch {
	case ctx.Err() != nil:
		return "", fmt.Errorf("it did not end within %v", commandTimeout)
	case len(output) > maxPassword:
		return "", fmt.Errorf("it printed more than %d bytes", maxPassword)
	case err != nil:
		return "", err
	case password == "":
		return "", errors.New("it printed nothing")
	case strings.ContainsAny(password, "\n\x00"):
		return "", errors.New("it printed more than one line")
	}
	return password, nil
}

// boundedOutput fails once it holds more than any password.
type boundedOutput []byte

func (o *boundedOutput) Write(p []byte) (int, error) {
	*o = append(*o, p...)
	if len(*o) > maxPassword {
		return len(p), io.ErrShortBuffer
	}
	return len(p), nil
}
