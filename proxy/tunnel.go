package proxy

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

// tunnel is a connection with a backend of its own, outside any pool.
type tunnel struct {
	identity
	key         key
	backend     *upstream.Conn
	replication bool
	hangUp      func()
}

// startOnlySettings cannot be applied to a backend that is running.
var startOnlySettings = []string{"ignore_system_indexes", "post_auth_delay", "log_connections", "log_disconnections", "jit_debugging_support", "jit_profiling_support"}

func (l *login) needsOwnBackend() bool {
	return l.startup.Replication != "" || slices.ContainsFunc(l.startup.Settings, func(setting wire.Setting) bool {
		return slices.Contains(startOnlySettings, strings.ToLower(setting.Name))
	})
}

// tunnel copies bytes both ways until either side ends or the server drains.
func (l *login) tunnel(ctx context.Context, secret upstream.Secret) (err error) {
	s := l.server
	t := &tunnel{identity: l.identity, key: newKey(l.startup.Minor), replication: l.startup.Replication != ""}
	parameters := slices.Clip(l.startup.Settings)
	if t.replication {
		parameters = append(parameters, wire.Setting{Name: "replication", Value: l.startup.Replication})
	}
	t.backend, err = s.options.Upstream.Connect(ctx, upstream.Login{Database: l.database, User: l.user, Secret: secret, Parameters: parameters})
	if err != nil {
		return err
	}
	hangUp := sync.OnceFunc(func() { _, _ = t.backend.Close(), l.conn.Close() })
	t.hangUp = hangUp
	s.register(&t.key, func() { s.tunnels[t.key.slot] = t })
	l.processID = t.key.slot
	defer hangUp()
	defer context.AfterFunc(s.accepting, hangUp)()

	var greeting []byte
	for name, value := range t.backend.Parameters {
		greeting = wire.Append(greeting, 'S', name, "\x00", value, "\x00")
	}
	greeting = wire.Append(greeting, 'K', string(binary.BigEndian.AppendUint32(nil, t.key.processID)), string(t.key.secret))
	if _, err := l.conn.Write(wire.Append(greeting, 'Z', "I")); err != nil {
		return io.EOF
	}
	// How a copy ended is nothing that could still be told to either side.
	var toPostgres sync.WaitGroup
	toPostgres.Go(func() {
		_, _ = io.Copy(t.backend.Conn, l.conn)
		hangUp()
	})
	_, _ = io.Copy(l.conn, t.backend.Conn)
	hangUp()
	toPostgres.Wait()
	return nil
}
