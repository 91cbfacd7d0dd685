// Package input holds a client's bytes from when they arrive until they have been dealt with.
//
// The first unread message may be blocked, and is then looked at again after
// each event. A long one is dealt with by its start, and its rest is streamed.
// Messages that were sent after a guard are kept until the guard has succeeded,
// so that they can be read again if Postgres has skipped them.
package input

import "github.com/pgherald/pgherald/proxy/internal/bytepool"

// Copy is how far a COPY FROM STDIN has come.
type Copy uint8

// The stages of a COPY.
const (
	NotCopying      Copy = iota
	Copying              // Postgres has asked for data
	CopyingSynced        // and the client's Sync has been dropped, as Postgres would
	CopyingWithData      // and has been sent some
)

// Input is the client's side of the conversation. The zero value is empty.
type Input struct {
	unread  bytepool.Queue
	ended   bool // nothing more will arrive
	blocked bool // the first unread message waits for something other than its own bytes
	refusal error
	copy    Copy

	remaining int  // of a message whose start has been dealt with
	forwarded bool // that start went to the backend

	guards int // replies without which the messages in sent may have to be read again
	sent   bytepool.Queue
}

// Read gives read the unread bytes followed by data, and keeps those that it has not used.
func (in *Input) Read(data []byte, read func(data []byte) (used int)) {
	in.blocked = false
	if in.unread.Len() == 0 {
		in.unread.Append(data[read(data):])
		return
	}
	in.unread.Append(data)
	in.unread.Discard(read(in.unread.Bytes()))
}

// Unread returns the bytes that wait.
func (in *Input) Unread() []byte { return in.unread.Bytes() }

// Held returns the memory that it takes.
func (in *Input) Held() int { return in.unread.Cap() + in.sent.Cap() }

// End records that nothing more will arrive.
func (in *Input) End() { in.ended = true }

// Ended reports that.
func (in *Input) Ended() bool { return in.ended }

// Block records that the first unread message waits for an event.
func (in *Input) Block() { in.blocked = true }

// Blocked reports that.
func (in *Input) Blocked() bool { return in.blocked }

// Refuse makes err the answer to the first unread message.
func (in *Input) Refuse(err error) { in.refusal = err }

// Refusal returns that answer, or nil.
func (in *Input) Refusal() error { return in.refusal }

// Copy returns how far a COPY has come.
func (in *Input) Copy() Copy { return in.copy }

// SetCopy records that.
func (in *Input) SetCopy(stage Copy) { in.copy = stage }

// Consume follows a message that has been dealt with.
func (in *Input) Consume(m *Message) {
	in.remaining, in.refusal = m.Size-len(m.Frame), nil
	if in.guards > 0 {
		in.sent.Append(m.Frame)
	}
}

// Streaming reports whether the rest of a message is still to come.
func (in *Input) Streaming() bool { return in.remaining > 0 }

// Forward says whether the rest of the message at hand goes to the backend.
func (in *Input) Forward(rest bool) { in.forwarded = rest }

// Forwarding reports whether it does.
func (in *Input) Forwarding() bool { return in.forwarded }

// Stream returns as much of data as belongs to that rest.
func (in *Input) Stream(data []byte) []byte {
	data = data[:min(len(data), in.remaining)]
	in.remaining -= len(data)
	return data
}

// Guard has messages kept from now on, until Confirm.
func (in *Input) Guard() { in.guards++ }

// Guarded reports whether they are.
func (in *Input) Guarded() bool { return in.guards > 0 }

// GuardedBytes returns how much has been kept.
func (in *Input) GuardedBytes() int { return in.sent.Len() }

// Confirm follows the reply that one Guard has waited for.
func (in *Input) Confirm() {
	in.guards--
	if in.guards <= 0 {
		in.Unguard()
	}
}

// Unguard forgets the messages that were kept.
func (in *Input) Unguard() {
	in.guards = 0
	in.sent.Reset()
}

// Rewind makes the messages that were kept the next to be read.
func (in *Input) Rewind() {
	in.sent.Append(in.unread.Bytes())
	in.unread, in.sent = in.sent, in.unread
	in.Unguard()
}

// Drop forgets what has not been read.
func (in *Input) Drop() { in.unread.Reset() }
