package input

import "github.com/pgherald/pgherald/wire"

// A message is looked at once it is whole, or once its window is full; the rest is streamed.
const (
	// TinyWindow is how much a client without a backend may have unread while memory is scarce.
	TinyWindow  = 4 << 10
	SmallWindow = 64 << 10
	SQLWindow   = 1 << 20 // for messages that carry SQL
)

// Message is a client's message, or the start of a long one.
type Message struct {
	Kind  byte
	Size  int // of all of it
	Frame []byte
	Next  []byte // what has arrived after it
}

// Cut returns the message at the start of data, if enough of it is there. Its header must be valid.
func Cut(data []byte) (m Message, enough bool) {
	m.Kind, m.Size = wire.Header(data)
	seen := min(m.Size, SmallWindow)
	if m.Kind == 'Q' || m.Kind == 'P' {
		seen = min(m.Size, SQLWindow)
	}
	if len(data) < seen {
		return m, false
	}
	m.Frame = data[:seen]
	if m.Whole() {
		m.Next = data[seen:]
	}
	return m, true
}

// CutShort returns a message that is only going to be dropped, however little of it is in data.
func CutShort(data []byte) (m Message) {
	m.Kind, m.Size = wire.Header(data)
	m.Frame = data[:min(len(data), m.Size)]
	return m
}

// Body returns what has been seen of it after its header.
func (m *Message) Body() []byte { return m.Frame[wire.HeaderSize:] }

// Whole reports whether that is all.
func (m *Message) Whole() bool { return len(m.Frame) == m.Size }

// Empty reports whether it has no body.
func (m *Message) Empty() bool { return m.Size == wire.HeaderSize }

// IsQuery reports whether it is a batch by itself.
func (m *Message) IsQuery() bool { return m.Kind == 'Q' || m.Kind == 'F' }

// SyncFollows reports whether a Sync has arrived right after it.
func (m *Message) SyncFollows() bool { return len(m.Next) > 0 && m.Next[0] == 'S' }

// SoleBind returns the Bind after an unnamed Parse, if all of the batch has come and has no other statement.
func (m *Message) SoleBind() (bind Message, ok bool) {
	for rest, seen := m.Next, 0; len(rest) >= wire.HeaderSize && m.Size+len(m.Next)-len(rest) < SmallWindow/2; seen++ {
		kind, size := wire.Header(rest)
		if size < wire.HeaderSize || size > len(rest) {
			break
		}
		switch body := rest[wire.HeaderSize:size]; {
		case seen == 0 && kind == 'B' && len(body) > 2 && body[0] == 0 && body[1] == 0:
			bind = Message{Kind: kind, Size: size, Frame: rest[:size]}
		case seen > 0 && (kind == 'E' || kind == 'H' && len(body) == 0 || kind == 'D' && string(body) == "P\x00"):
		default:
			return bind, seen > 0 && kind == 'S' && len(body) == 0
		}
		rest = rest[size:]
	}
	return bind, false
}

// Include makes the message that follows m part of it.
func (m *Message) Include(next *Message) {
	m.Size += next.Size
	m.Frame = m.Frame[:m.Size]
}
