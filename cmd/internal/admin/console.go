// Package admin is the console that psql reaches as the database pgherald.
//
// The proxy hands over a client that has logged in. If its role is an
// administrator's, a session reads its messages, in the simple or the extended
// protocol, and looks each statement up among the commands. Where a column
// means what it does in PgBouncer it has the same name and unit, so that
// dashboards and habits carry over. Nothing here uses a backend: the console
// works while the pools are full or paused.
package admin

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/proxy"
	"github.com/pgherald/pgherald/wire"
)

// Console serves administrators. Set every exported field before use.
type Console struct {
	Clusters []*monitor.Monitor // at least one
	Log      *slog.Logger
	Admins   func() []string
	Readers  func() []string         // may only SHOW
	Shutdown func(Shutdown)          // must not block
	Settings func() []config.Setting // without secrets
	Reload   func() (needRestart []string, err error)

	averages sync.Map // a cluster's *monitor.Monitor, or nil for all -> *averages
	running  sync.Map // session.key -> the context.CancelFunc of its command
}

// proxy is the same for all clusters.
func (c *Console) proxy() *proxy.Server { return c.Clusters[0].Proxy }

// Shutdown is how the process is to end, in the words of the command.
type Shutdown string

// The ways to end.
const (
	Immediately    Shutdown = ""
	WaitForServers Shutdown = "WAIT_FOR_SERVERS"
	WaitForClients Shutdown = "WAIT_FOR_CLIENTS"
)

// Serve owns conn, which has been sent AuthenticationOk, until the client leaves or ctx ends.
func (c *Console) Serve(ctx context.Context, conn net.Conn, user string) {
	key := make([]byte, 8)
	_, _ = rand.Read(key) // never fails
	key[0] &= 0x7f        // drivers read the process id as signed
	s := &session{console: c, conn: conn, user: user, key: string(key)}
	defer context.AfterFunc(ctx, func() {
		_ = conn.SetReadDeadline(time.Now())
		_ = conn.SetWriteDeadline(time.Now().Add(time.Second)) // for the answer to SHUTDOWN
	})()

	err := c.admit(user, false)
	if err == nil {
		for _, parameter := range [][2]string{
			// Drivers read the leading number to choose their features.
			{"server_version", "15.0 (pgherald " + c.Clusters[0].Version + ")"},
			{"server_encoding", "UTF8"}, {"client_encoding", "UTF8"}, {"DateStyle", "ISO, MDY"}, {"TimeZone", "UTC"},
			{"integer_datetimes", "on"}, {"standard_conforming_strings", "on"},
		} {
			s.send(&pgproto3.ParameterStatus{Name: parameter[0], Value: parameter[1]})
		}
		s.send(&pgproto3.BackendKeyData{ProcessID: binary.BigEndian.Uint32(key), SecretKey: key[4:]})
		err = s.serve(ctx)
	}
	if refusal, forClient := errors.AsType[*pgconn.PgError](err); forClient {
		s.out = wire.AppendError(s.out, "FATAL", refusal)
		s.flush()
	}
}

// Cancel interrupts the command of the session that has this key, and reports whether there is one.
func (c *Console) Cancel(key []byte) bool {
	cancel, found := c.running.Load(string(key))
	if found {
		cancel.(context.CancelFunc)()
	}
	return found
}

func (c *Console) admit(user string, toSteer bool) error {
	if user == auth.OwnAccount || slices.Contains(c.Admins(), user) || !toSteer && slices.Contains(c.Readers(), user) {
		return nil
	}
	c.Log.Warn("refused the admin console", "user", user)
	refusal := wire.Errorf("42501", "permission denied for the admin console")
	refusal.Hint = "It admits the roles in admin_users, which by default is the service role. Those in stats_users can only SHOW."
	return refusal
}

func (c *Console) run(ctx context.Context, s *session, statement statement) ([][]any, error) {
	// A reload may have taken the right away.
	if err := c.admit(s.user, statement.steers); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c.running.Store(s.key, cancel)
	defer c.running.Delete(s.key)
	return statement.run(ctx, s)
}
