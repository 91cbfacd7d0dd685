package proxy

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/session"
	"github.com/pgherald/pgherald/wire"
)

// tunnelStage is how far a tunnel's life has come. It only grows.
type tunnelStage uint8

const (
	tunnelOpen     tunnelStage = iota
	tunnelDraining             // it closes when it is next idle
	tunnelClosing              // the client is no longer read, and the backend is told to exit
	tunnelAborted              // neither side is waited for
	tunnelClosed
)

// tunnel is a connection with a backend of its own, outside any pool.
type tunnel struct {
	identity
	key         key
	conn        net.Conn
	backend     *upstream.Conn
	replication bool

	mu       sync.Mutex // guards the rest
	stage    tunnelStage
	activity activity
	reason   session.Reason
	fatal    error // what the client is told last, if the proxy ends the tunnel
}

// startOnlySettings cannot be applied to a backend that is running.
var startOnlySettings = []string{
	"ignore_system_indexes", "post_auth_delay", "log_connections", "log_disconnections", "jit_debugging_support", "jit_profiling_support",
}

func (l *login) needsOwnBackend() bool {
	return l.startup.Replication != "" || slices.ContainsFunc(l.startup.Settings, func(setting wire.Setting) bool {
		return slices.Contains(startOnlySettings, strings.ToLower(setting.Name))
	})
}

// tunnel serves a client until either side ends, or the proxy ends it. The caller sends the error as FATAL.
func (l *login) tunnel(ctx context.Context, secret upstream.Secret) (session.Reason, error) {
	s := l.server
	t := &tunnel{identity: l.identity, key: newKey(l.startup.Minor), conn: l.conn, replication: l.startup.Replication != ""}
	parameters := slices.Clip(l.startup.Settings)
	if l.reads {
		parameters = append(parameters, readOnly...)
	}
	if t.replication {
		parameters = append(parameters, wire.Setting{Name: "replication", Value: l.startup.Replication})
	}
	account := upstream.Login{Database: l.database, User: l.user, Secret: secret, Parameters: parameters}
	var err error
	t.backend, err = l.cluster.Upstream.Connect(ctx, account)
	if err != nil {
		if refusal, ok := errors.AsType[refusalAfterGreeting](err); ok {
			reported, notices := refusal.Greeting()
			l.unsent = t.appendGreeting(l.unsent, reported, notices)
		}
		return session.LoginFailed, err
	}
	s.register(&t.key, func() {
		t.key.processID = t.backend.ProcessID
		s.tunnels[t.key.slot] = t
	})
	l.processID = t.key.slot
	defer context.AfterFunc(s.accepting, t.drain)()
	defer context.AfterFunc(s.life, func() { t.abort(shutdown, errShutdown) })()

	reason, err := t.run()
	if err == nil {
		s.disconnected(reason, nil, &t.identity)
	}
	return reason, err
}

// refusalAfterGreeting is the error of a login event trigger.
type refusalAfterGreeting interface {
	error
	Greeting() (parameters map[string]string, notices []byte)
}

func (t *tunnel) appendGreeting(dst []byte, parameters map[string]string, notices []byte) []byte {
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		dst = wire.Append(dst, 'S', name, "\x00", parameters[name], "\x00")
	}
	dst = wire.Append(dst, 'K', string(binary.BigEndian.AppendUint32(nil, t.key.processID)), string(t.key.secret))
	return append(dst, notices...)
}

func (t *tunnel) run() (session.Reason, error) {
	var toPostgres sync.WaitGroup
	toPostgres.Go(t.copyToPostgres)
	betweenMessages := t.copyToClient()

	t.mu.Lock()
	abandonsQuery := t.stage == tunnelAborted && t.fatal != nil && !t.activity.idle()
	t.stage = tunnelClosed
	reason, fatal := t.reason, t.fatal
	t.mu.Unlock()

	_ = t.backend.Close()
	_ = t.conn.SetReadDeadline(time.Now())
	toPostgres.Wait()
	if abandonsQuery {
		ctx, stop := context.WithTimeout(context.Background(), lastWords)
		defer stop()
		_ = t.backend.Cancel(ctx) // without it the query ends when it next writes
	}
	if fatal == nil {
		return session.ClientLeft, nil
	}
	if !betweenMessages {
		_ = t.conn.Close() // an error would be read as the rest of a value
	}
	return reason, fatal
}

// copyToClient reports whether the client has got whole messages only.
func (t *tunnel) copyToClient() (betweenMessages bool) {
	greeting := t.appendGreeting(nil, t.backend.Parameters, t.backend.Notices)
	if _, err := t.conn.Write(wire.Append(greeting, 'Z', "I")); err != nil {
		return false
	}
	// Postgres flushes in the middle of a row and then runs on. Holding that part back leaves room for a FATAL,
	// except within a row that is larger than the buffer.
	replies := newMessageStream(t.backend.Conn, tunnelBuffer)
	for replies.read() == nil {
		t.mu.Lock()
		data := replies.take(t.activity.received)
		t.closeIfIdle()
		t.mu.Unlock()
		if !writeAll(t.conn, data) {
			return false
		}
	}
	return replies.betweenMessages()
}

func (t *tunnel) copyToPostgres() {
	requests := newMessageStream(t.conn, 0)
	for {
		err := requests.read()
		var data []byte
		t.mu.Lock()
		stage := t.stage
		if stage < tunnelClosing {
			data = requests.take(t.activity.sent)
			t.activity.midMessage = !requests.betweenMessages()
			t.closeIfIdle()
		}
		t.mu.Unlock()
		switch {
		case stage == tunnelClosing:
			// Postgres answers whatever precedes a Terminate, and copyToClient ends when it has exited.
			writeAll(t.backend.Conn, wire.Append(nil, 'X'))
			return
		case err != nil:
			t.abort(session.ClientLeft, nil)
			return
		case !writeAll(t.backend.Conn, data):
			return // copyToClient ends too, after Postgres's last words
		}
	}
}

func writeAll(dst io.Writer, data []byte) (ok bool) {
	if len(data) == 0 {
		return true
	}
	_, err := dst.Write(data)
	return err == nil
}

// drain closes the tunnel when it is next idle. A replication client stays, since even
// an idle one may hold a temporary slot or an exported snapshot.
func (t *tunnel) drain() {
	if t.replication {
		return
	}
	time.AfterFunc(drainGrace-time.Since(t.connected), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.stage = max(t.stage, tunnelDraining)
		t.closeIfIdle()
	})
}

// closeIfIdle needs the lock.
func (t *tunnel) closeIfIdle() {
	if t.stage != tunnelDraining || !t.activity.idle() {
		return
	}
	t.stage, t.reason, t.fatal = tunnelClosing, shutdown, errShutdown
	_ = t.conn.SetReadDeadline(time.Now()) // wakes copyToPostgres
}

// abort ends the tunnel whatever it is doing. With an error to tell the client, its query is cancelled.
func (t *tunnel) abort(reason session.Reason, fatal error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stage >= tunnelAborted {
		return
	}
	t.stage, t.reason, t.fatal = tunnelAborted, reason, fatal
	// These wake both copies. A deadline fails only on a closed socket.
	_ = t.backend.SetDeadline(time.Now())
	_ = t.conn.SetReadDeadline(time.Now())
	_ = t.conn.SetWriteDeadline(time.Now().Add(lastWords))
}
