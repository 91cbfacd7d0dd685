package proxy

import (
	"io"
	"math"

	"github.com/pgherald/pgherald/wire"
)

// tunnelBuffer is all that a tunnel holds for each direction.
const tunnelBuffer = 32 << 10

// messageStream finds the message boundaries in one direction of a tunnel.
type messageStream struct {
	source io.Reader
	// holdUpTo is the size up to which a message is passed on only when it is whole. At most tunnelBuffer.
	holdUpTo int
	buffer   []byte
	unsent   []byte // a part of buffer
	rest     int    // what is still to be passed on of a message that has begun
}

func newMessageStream(source io.Reader, holdUpTo int) *messageStream {
	return &messageStream{source: source, holdUpTo: holdUpTo, buffer: make([]byte, tunnelBuffer)}
}

// read waits for more bytes. It overwrites what take has returned.
func (m *messageStream) read() error {
	held := copy(m.buffer, m.unsent)
	size, err := io.ReadAtLeast(m.source, m.buffer[held:], 1)
	m.unsent = m.buffer[:held+size]
	return err
}

// take returns the bytes that can be passed on, and shows visit each message that
// begins in them. The body is whole unless the message is larger than holdUpTo.
func (m *messageStream) take(visit func(kind byte, body []byte)) []byte {
	data := m.unsent
	for {
		passed := min(m.rest, len(m.unsent))
		m.rest -= passed
		m.unsent = m.unsent[passed:]
		if len(m.unsent) < wire.HeaderSize {
			break
		}
		kind, size := wire.Header(m.unsent)
		if size < wire.HeaderSize {
			size = math.MaxInt // no boundary follows an invalid length, and the receiver says what is wrong
		}
		if size > len(m.unsent) && size <= m.holdUpTo {
			break
		}
		visit(kind, m.unsent[wire.HeaderSize:min(size, len(m.unsent))])
		m.rest = size
	}
	return data[:len(data)-len(m.unsent)]
}

func (m *messageStream) betweenMessages() bool { return m.rest == 0 }

// activity tells from the types of a tunnel's messages whether its client is idle. A Query that
// Postgres skips, between an error and a Sync, leaves the client busy for good: drain_timeout then ends it.
type activity struct {
	owed          int  // ReadyForQuery messages
	unsynced      bool // extended-protocol messages await a Sync
	midMessage    bool // of the client's
	inTransaction bool
	// command is Query or Execute for as long as COPY data may follow it, and otherwise 0.
	command byte
	// syncs have followed command. Postgres ignores them if it is a COPY FROM STDIN.
	syncs int
}

func (a *activity) idle() bool {
	return a.owed == 0 && !a.unsynced && !a.midMessage && !a.inTransaction
}

func (a *activity) sent(kind byte, _ []byte) {
	switch kind {
	case 'Q', 'F': // Query, FunctionCall
		a.owed++
		a.unsynced, a.command, a.syncs = false, 'Q', 0
	case 'E': // Execute
		a.unsynced, a.command, a.syncs = true, 'E', 0
	case 'P', 'B', 'D', 'C': // Parse, Bind, Describe, Close
		a.unsynced, a.command, a.syncs = true, 0, 0
	case 'S': // Sync
		a.owed++
		a.unsynced = false
		if a.command != 0 {
			a.syncs++
		}
	case 'd', 'c', 'f': // CopyData, CopyDone, CopyFail
		a.owed -= a.syncs
		a.syncs = 0
		a.unsynced = a.unsynced || a.command == 'E'
		if kind != 'd' {
			a.command = 0
		}
	}
}

func (a *activity) received(kind byte, body []byte) {
	if kind != 'Z' { // ReadyForQuery
		return
	}
	a.inTransaction = string(body) != "I"
	a.owed = max(0, a.owed-1)
	a.syncs = min(a.syncs, a.owed)
	if a.owed == 0 && !a.unsynced {
		a.command = 0
	}
}
