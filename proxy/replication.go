package proxy

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
	"sync"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

// tunnel is a replication connection, which has a backend of its own outside any pool.
type tunnel struct {
	identity
	key     key
	backend *upstream.Conn
}

// replicate copies bytes both ways until either side ends or the server drains.
func (l *login) replicate(ctx context.Context, secret upstream.Secret) (err error) {
	s := l.server
	t := &tunnel{identity: l.identity, key: newKey(l.startup.Minor)}
	parameters := append(slices.Clip(l.startup.Settings), wire.Setting{Name: "replication", Value: l.startup.Replication})
	t.backend, err = s.options.Upstream.Connect(ctx, upstream.Login{Database: l.database, User: l.user, Secret: secret, Parameters: parameters})
	if err != nil {
		return err
	}
	s.register(&t.key, func() { s.tunnels[t.key.slot] = t })
	l.processID = t.key.slot
	hangUp := sync.OnceFunc(func() { _, _ = t.backend.Close(), l.conn.Close() })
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
