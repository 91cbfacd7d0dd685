package session

import (
	"slices"

	"github.com/pgherald/pgherald/internal/socket/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// Backend is what is known of one connection to Postgres. It belongs to the session that holds it.
type Backend struct {
	// Out holds the bytes for Postgres.
	Out bytepool.Queue

	processID uint32
	leases    uint64
	doubtful  bool // it is closed rather than used by another client
	cancels   int  // cancel requests under way

	in       bytepool.Queue // the start of a reply
	reply    stream
	expected []expectation // from index first on
	first    int
	// boundaries counts the ReadyForQuery messages that are expected.
	boundaries int
	// inBatch is set while it has extended-protocol messages that no Sync has followed.
	inBatch bool
	// unflushed is set while it may hold replies back.
	unflushed bool

	settings   *pairs
	parameters *pairs // as last reported
	known      *pairs // parameters when settings were last known to be right
	dialect    *pairs // the parameters that decide what a statement's text means
	listens    bool
	usedTemp   bool
	sequences  sequenceState

	statementCache
}

// lease names one period for which a session held a backend.
type lease struct {
	backend *Backend
	number  uint64
}

// NewBackend describes a connection that has just logged in.
func NewBackend(processID uint32, parameters map[string]string) *Backend {
	b := &Backend{processID: processID}
	b.setParameters(pairsOf(parameters))
	b.known = b.parameters
	return b
}

// Statements returns how many statements it keeps prepared.
func (b *Backend) Statements() int { return len(b.cache) + len(b.named) }

func (b *Backend) setParameters(parameters *pairs) {
	b.parameters = parameters
	dialect := map[string]string{}
	for _, name := range []string{"client_encoding", "standard_conforming_strings", "DateStyle", "IntervalStyle", "TimeZone"} {
		dialect[name], _ = parameters.get(name)
	}
	b.dialect = pairsOf(dialect)
}

// changeClient forgets what belonged to the previous client.
func (b *Backend) changeClient() {
	b.unnamedInStep, b.sequences = false, sequenceState{foreign: b.leases > 0}
	for name := range b.named {
		b.closeStatement(name, nil)
	}
	clear(b.named)
	b.inBatch = false // Close starts no transaction and cannot fail
}

// expectation is a message that Postgres has yet to answer in full.
type expectation struct {
	kind byte // the message's type
	// hidden marks a message of the proxy's own, whose reply the client does not get.
	hidden bool
	// forQuery marks a hidden message sent on behalf of a simple query, which fails with it.
	forQuery bool
	// renamed marks a message whose error may show a name that the client does not know.
	renamed string
	// unnamed is how many bytes of Backend.unnamedBodies this Parse accounts for.
	unnamed int
	hooks   *hooks
	watch   *watch
}

// hooks are the rare things that an expectation can do.
type hooks struct {
	// reply sees every message of a successful reply.
	reply func(kind byte, body []byte)
	// undo runs if the message fails or is skipped.
	undo func()
	// failure takes the error, in place of the client.
	failure func(error)
	// substitute is sent to the client in place of the error.
	substitute error
}

func (e *expectation) isBoundary() bool { return e.kind == 'S' || e.kind == 'Q' || e.kind == 'F' }

func (b *Backend) expect(e expectation) {
	if b.first > 0 && len(b.expected) == cap(b.expected) {
		b.expected, b.first = slices.Delete(b.expected, 0, b.first), 0
	}
	b.expected = append(b.expected, e)
	if e.isBoundary() {
		b.boundaries++
	}
	b.inBatch, b.unflushed = !e.isBoundary(), !e.isBoundary()
}

func (b *Backend) pending() []expectation { return b.expected[b.first:] }

func (b *Backend) pop() {
	if b.expected[b.first].isBoundary() {
		b.boundaries--
	}
	b.expected[b.first] = expectation{}
	if b.first++; b.first == len(b.expected) {
		b.expected, b.first = b.expected[:0], 0
	}
}

func (b *Backend) owesClient() bool {
	return slices.ContainsFunc(b.pending(), func(e expectation) bool { return !e.hidden })
}

// drained is the step that waits for every reply.
func (b *Backend) drained() bool {
	if len(b.pending()) == 0 {
		return true
	}
	if b.unflushed {
		b.send('H')
		b.unflushed = false
	}
	return false
}

func (b *Backend) send(kind byte, parts ...string) {
	tail := b.Out.Tail()
	*tail = wire.Append(*tail, kind, parts...)
}
