package proxy

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy/internal/netloop"
	"github.com/pgherald/pgherald/proxy/internal/pool"
	"github.com/pgherald/pgherald/proxy/internal/session"
	sessionbackend "github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/wire"
)

// exitTimeout bounds the wait for Postgres to close a backend, until when it counts against the pool's size.
const exitTimeout = time.Second

// backend is one pooled connection to Postgres.
type backend struct {
	pool      *rolePool
	place     *pool.Backend
	standby   *upstream.Standby // nil on the primary
	conn      *upstream.Conn    // only for cancel requests and its addresses
	socket    *netloop.Socket
	tls       uint16
	connected time.Time
	ended     chan struct{}
	heard     *client // is owed a respond; only the socket's reader uses it

	// These belong to whoever has taken it from the pool.
	state  *session.Backend
	paused bool
	fate   session.Fate
	// statements is for the admin console, which must not touch state.
	statements atomic.Int32

	// owner is set with mu held, and cleared with the owner's lock held.
	owner atomic.Pointer[client]
	mu    sync.Mutex
	dead  atomic.Bool // set with mu held: it spoke, or ended, while it had no owner
	// unread is paused, for others than the owner.
	unread atomic.Bool
}

func (p *rolePool) Open(ctx context.Context, place *pool.Backend, _ pool.Owner) (pool.Conn, error) {
	return p.open(ctx, place, nil)
}

// open takes nil for the primary.
func (p *rolePool) open(ctx context.Context, place *pool.Backend, standby *upstream.Standby) (_ pool.Conn, err error) {
	d := p.database
	defer func() {
		if err != nil && ctx.Err() == nil {
			p.logFault(err)
		}
	}()
	login := upstream.Login{Database: d.name, User: p.user, Secret: p.identity.Load().Secret, Pooled: true, Wrap: netloop.Wrap}
	if p.reads {
		login.Standby, login.Parameters = standby, readOnly
	}
	b := &backend{pool: p, place: place, standby: standby, connected: time.Now(), ended: make(chan struct{})}
	if b.conn, err = d.cluster.Upstream.Connect(ctx, login); err != nil {
		return nil, err
	}
	searchPath, err := p.noteDefaults(ctx, b.conn, standby)
	if err != nil {
		_ = b.conn.Close()
		return nil, wire.Errorf("08006", "pgherald cannot open a backend: %v", err)
	}
	if p.reads {
		b.conn.Parameters["in_hot_standby"] = "on" // drivers choose a server by it, and it must not change under them
	}
	b.state, b.tls = session.NewBackend(sessionbackend.Login{
		ProcessID: b.conn.ProcessID, Parameters: b.conn.Parameters, Notices: b.conn.Notices,
		SearchPath: searchPath, Standby: standby != nil, Triggered: p.identity.Load().LoginTrigger,
	}), tlsVersion(b.conn.Conn)
	if b.socket, err = d.server.sockets.Adopt(b.conn.Conn, b); err != nil {
		_ = b.conn.Close()
		return nil, wire.Errorf("08006", "pgherald cannot open a backend: %v", err)
	}
	b.socket.Memory = &d.cluster.buffers
	b.socket.Start()
	cause := upstream.ErrMoved
	if standby != nil {
		cause = upstream.ErrHung
	}
	b.conn.OnCut(func() { b.cut(cause) })
	return b, nil
}

// release gives the backend back to its pool.
func (b *backend) release(fate session.Fate, from *client) {
	b.statements.Store(int32(b.state.Cache.Len()))
	b.fate = fate
	if fate == session.Reuse && !b.dead.Load() {
		b.pool.Release(b.place, &from.place, b.state.Tag(), &from.grants)
	} else {
		b.pool.Discard(b.place)
	}
}

// Close runs on a goroutine of the pool's.
func (b *backend) Close() {
	defer b.conn.Forget()
	if b.fate == session.Abort {
		// Closed first, so that what is queued behind the cancelled query cannot be answered either.
		b.socket.Close()
		ctx, stop := context.WithTimeout(context.Background(), exitTimeout)
		_ = b.conn.Cancel(ctx) // without it the query ends when it next writes
		stop()
	} else {
		_ = b.socket.Write(wire.Append(nil, 'X'))
		select {
		case <-b.ended:
		case <-time.After(exitTimeout):
		}
		b.socket.Close()
	}
}

func (b *backend) setOwner(c *client) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dead.Load() || b.standby != nil && b.standby.IsGone() {
		return false
	}
	b.owner.Store(c)
	return true
}

func (b *backend) pause(paused bool) {
	if paused != b.paused {
		b.paused = paused
		b.unread.Store(paused)
		b.socket.Pause(paused)
	}
}

// toOwner runs an event of the owner's session, and reports false if there is none.
// Whatever Postgres says to a backend that no one uses is a reason to close it.
func (b *backend) toOwner(event func(*session.Session)) bool {
	for {
		c := b.owner.Load()
		if c == nil {
			b.mu.Lock()
			unowned := b.owner.Load() == nil
			news := unowned && !b.dead.Swap(true)
			b.mu.Unlock()
			if news {
				b.pool.Spoil(b.place)
			}
			if unowned {
				return false
			}
			continue
		}
		told := false
		c.hear(func() {
			if told = c.backend == b; told {
				event(c.session)
			}
		})
		if told {
			if b.heard != c {
				b.Respond()
			}
			b.heard = c
			return true
		}
	}
}

func (b *backend) Received(data []byte) {
	if b.standby == nil && endsInTermination(data) {
		b.pool.database.cluster.noteTermination(b.pool.user)
	}
	first := !b.dead.Load()
	if !b.toOwner(func(s *session.Session) { s.FromBackend(data) }) && first && data[0] == 'A' {
		b.pool.database.cluster.logHiddenListen(b.pool.database.name)
	}
}

func (b *backend) Respond() {
	if c := b.heard; c != nil {
		b.heard = nil
		c.respond()
	}
}

func (b *backend) Drained() {
	if c := b.owner.Load(); c != nil {
		c.advance()
	}
}

func (b *backend) Ended(err error) {
	close(b.ended)
	b.toOwner(func(s *session.Session) { s.BackendEnded(err) })
}
