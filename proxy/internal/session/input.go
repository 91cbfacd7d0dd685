package session

import (
	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// A message is looked at once it is whole, or once its window is full; the rest is streamed.
const (
	smallWindow = 64 << 10
	sqlWindow   = 1 << 20 // for messages that carry SQL
)

// stream is the rest of a message whose start has been dealt with.
type stream struct {
	remaining int
	forward   bool
}

// hold says which of the client's messages must wait until every reply has come.
type hold uint8

const (
	holdNone    hold = iota
	holdButSync      // the Sync that ends the current batch may pass
	holdAll
)

// skip says what happens to the client's messages after an error.
type skip uint8

const (
	skipNone      skip = iota
	skipUntilSync      // as in Postgres
	skipQuery          // the simple query at hand has failed, and is owed its ReadyForQuery
)

type copyState uint8

const (
	notCopying      copyState = iota
	copying                   // Postgres has asked for data
	copyingSynced             // and the client's Sync has been dropped, as Postgres would
	copyingWithData           // and has been sent some
)

// input is the client's side of the conversation.
type input struct {
	unread bytepool.Queue
	rest   stream
	ended  bool // nothing more will arrive
	// blocked is set if the first unread message waits for something other than its own bytes.
	blocked bool
	// refusal, if set, is the answer to that message.
	refusal error
	// joined is set once its channels have been asked for, and uncached once it has failed as a cached statement.
	joined, uncached bool

	hold hold
	skip skip
	copy copyState

	// guards counts the replies without which messages may have to be played again, for which they are kept in sent.
	guards int
	sent   bytepool.Queue
}

// consume follows a message that has been dealt with.
func (in *input) consume(m *message) {
	in.rest.remaining, in.refusal, in.joined, in.uncached = m.size-len(m.frame), nil, false, false
	if in.guards > 0 {
		in.sent.Append(m.frame)
	}
}

// confirm follows one of the replies that guards counts.
func (in *input) confirm() {
	if in.guards = max(in.guards-1, 0); in.guards == 0 {
		in.sent.Reset()
	}
}

// rewind makes the messages that were kept the next to be read.
func (in *input) rewind() {
	in.sent.Append(in.unread.Bytes())
	in.unread, in.sent = in.sent, in.unread
	in.hold, in.guards = holdNone, 0
	in.confirm()
}

// message is a client's message, or the start of a long one.
type message struct {
	kind  byte
	size  int // of all of it
	frame []byte
	next  []byte // what has arrived behind it
}

// cutMessage returns the message at the start of data, if enough of it is there. Its header must be valid.
func cutMessage(data []byte) (m message, enough bool) {
	m.kind, m.size = wire.Header(data)
	seen := min(m.size, smallWindow)
	if m.kind == 'Q' || m.kind == 'P' {
		seen = min(m.size, sqlWindow)
	}
	if len(data) < seen {
		return m, false
	}
	if m.frame = data[:seen]; m.whole() {
		m.next = data[seen:]
	}
	return m, true
}

func (m *message) body() []byte      { return m.frame[wire.HeaderSize:] }
func (m *message) whole() bool       { return len(m.frame) == m.size }
func (m *message) isQuery() bool     { return m.kind == 'Q' || m.kind == 'F' }
func (m *message) syncFollows() bool { return len(m.next) > 0 && m.next[0] == 'S' }

// note is that of a hidden message without which m cannot succeed.
func (m *message) note() note { return note{forQuery: m.isQuery()} }
