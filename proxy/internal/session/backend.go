package session

import (
	"math"

	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Backend is what is known of one connection to Postgres. It belongs to the session that holds it.
type Backend struct {
	pipeline.Pipeline[note]

	processID uint32
	notices   []byte // of its login
	leases    uint64
	mustClose bool  // rather than serve another client
	cancels   int   // cancel requests under way
	fatal     error // that it has sent, and the client has got

	unread bytepool.Queue // the start of a reply
	reply  stream

	settings   settings.Set
	parameters settings.Set // as last reported
	cache      prepared.Cache[sqlscan.Result]
	listens    bool
	usedTemp   bool
	sequences  owner
	// keptTurns counts down the transactions after which its client keeps it for a moment, and turns up those after which it has.
	keptTurns, turns int
	// heard is set if every notification that it has sent has reached the feeds.
	heard bool

	// foreign is set from when it changes client until that has made sure that nothing of the last is left.
	foreign bool
	// edition is the oldest of the catalog's by which anything that it has run was scanned: 0 if that was unsure, or ranNothing.
	edition uint64
	// alterations is the catalog's count when it last discarded its plans.
	alterations uint64
}

// ranNothing is the edition of a backend that is new or has been scrubbed.
const ranNothing = math.MaxUint64

// note is what the session remembers of a request.
type note struct {
	// forQuery marks a hidden message sent on behalf of a simple query, which fails with it.
	forQuery bool
	// statement is that of an unnamed Parse, or one whose error may show a name that the client does not know.
	statement *statement
	// unnamed marks a Parse of the unnamed statement: it is one more than the size of the body that was kept.
	unnamed int
	watch   *watch
	// cached marks a message that stands for an unnamed Parse and its Bind.
	cached bool
}

type request = pipeline.Request[note]

// lease names one period for which a session held a backend.
type lease struct {
	backend *Backend
	number  uint64
}

// Login is what a new backend has said of itself.
type Login struct {
	ProcessID  uint32
	Parameters map[string]string
	Notices    []byte
	// Triggered is set if a login event trigger may have left something on it.
	Triggered bool
}

// NewBackend describes a connection that has just logged in.
func NewBackend(login Login) *Backend {
	b := &Backend{processID: login.ProcessID, parameters: settings.Of(login.Parameters), notices: login.Notices, foreign: login.Triggered, heard: !login.Triggered}
	if !login.Triggered {
		b.edition = ranNothing
	}
	return b
}

// Statements returns how many statements it keeps prepared.
func (b *Backend) Statements() int { return b.cache.Len() }

// Tag stands for its settings, as Want.Tag does for a client's.
func (b *Backend) Tag() any { return b.settings }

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
	for _, name := range b.cache.Trim(limit) {
		b.Close(name, pipeline.Undoing(func() { b.cache.Abandon(name) }))
	}
}

// newStatement returns a name for a statement, for which it makes room.
func (b *Backend) newStatement(cacheSize int) string {
	b.trim(cacheSize - 1)
	return b.cache.NewName()
}
