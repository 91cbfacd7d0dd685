package session

import (
	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
)

// Backend is one connection to Postgres: what it has, and what is on its way. It belongs to the session that holds it.
type Backend struct {
	backend.State
	pipeline.Pipeline[note]

	leases  uint64
	cancels int   // cancel requests under way
	fatal   error // that it has sent, and the client has got
	// cancelled is set if a cancel request has been sent since its last guard. Postgres may confirm that before it has raised the error.
	cancelled bool
	// heard is set if every notification that it has sent has reached the feeds.
	heard bool

	unread bytepool.Queue // the start of a reply
	reply  stream
}

// stream is the rest of a reply whose start has been dealt with.
type stream struct {
	remaining int
	forward   bool
}

// note is what the session remembers of a request.
type note struct {
	// forQuery marks a hidden message sent on behalf of a simple query, which fails with it.
	forQuery bool
	// statement is that of an unnamed Parse, or one whose error may show a name that the client does not know.
	statement *client.Statement
	// unnamed marks a Parse of the unnamed statement: it is one more than the size of the body that was kept.
	unnamed int
	watch   *client.Watch
	// cached marks a message that stands for an unnamed Parse and its Bind.
	cached bool
}

// noteFor is that of a hidden message without which m cannot succeed.
func noteFor(m *input.Message) note { return note{forQuery: m.IsQuery()} }

type request = pipeline.Request[note]

// NewBackend describes a connection that has just logged in.
func NewBackend(login backend.Login) *Backend {
	return &Backend{State: backend.New(login), heard: !login.Triggered}
}

// quiet reports whether nothing is on its way to it or from it.
func (b *Backend) quiet() bool { return len(b.Pending()) == 0 && b.cancels == 0 }

func (b *Backend) beginCancel() {
	b.cancels++
	b.cancelled = true
}

// drain is the step that waits for every reply.
func (b *Backend) drain() outcome {
	if len(b.Pending()) == 0 {
		return done
	}
	b.Flush()
	return forReplies
}

// trim closes the least recently used statements until at most limit are left.
func (b *Backend) trim(limit int) {
	for _, name := range b.Cache.Trim(limit) {
		b.Close(name, pipeline.Undoing(func() { b.Cache.Abandon(name) }))
	}
}

// newStatement returns a name for a statement, for which it makes room.
func (b *Backend) newStatement(cacheSize int) string {
	b.trim(cacheSize - 1)
	return b.Cache.NewName()
}
