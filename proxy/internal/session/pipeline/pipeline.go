// Package pipeline knows what has been sent to one backend, which reply is owed
// to whom, and what an error skips.
//
// Each message that Postgres answers joins a queue as a Request. Replies are
// matched against its head. After an error in the extended protocol Postgres
// skips everything up to the next Sync, a simple Query included; Skip drops
// those requests and runs their undo hooks, last first.
package pipeline

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// Request is a message that Postgres has yet to answer in full.
type Request[N any] struct {
	Kind byte // the message's type
	// Hidden marks a message of the proxy's own, whose reply the client does not get.
	Hidden bool
	Hooks  *Hooks
	Note   N // the sender's
}

// Guard is the kind of the one request that stands for all messages of a guard, of which only the last is a Close.
const Guard = 'g'

// Hooks are what a request does on its reply. Any may be nil.
type Hooks struct {
	// Reply sees every message of a successful reply.
	Reply func(kind byte, body []byte)
	// Undo runs if the message fails or is skipped.
	Undo func()
	// Failure takes the error, in place of the client.
	Failure func(error)
	// Substitute is sent to the client in place of the error.
	Substitute error
}

// Then returns hooks that run f when the message has succeeded.
func Then(f func()) *Hooks { return &Hooks{Reply: func(byte, []byte) { f() }} }

// Undoing returns hooks that run undo, which may be nil, if the message fails or is skipped.
func Undoing(undo func()) *Hooks {
	if undo == nil {
		return nil
	}
	return &Hooks{Undo: undo}
}

// IsBoundary reports whether a ReadyForQuery ends the reply.
func (r *Request[N]) IsBoundary() bool { return r.Kind == 'S' || r.Kind == 'Q' || r.Kind == 'F' }

// EndsWith reports whether a reply of that type is the last.
func (r *Request[N]) EndsWith(reply byte) bool {
	switch r.Kind {
	case 'P':
		return reply == '1'
	case 'B':
		return reply == '2'
	case 'C', Guard:
		return reply == '3'
	case 'D':
		return reply == 'T' || reply == 'n'
	case 'E':
		return reply == 'C' || reply == 'I' || reply == 's'
	}
	return reply == 'Z'
}

// Pipeline is the traffic of one backend. The zero value is empty.
type Pipeline[N any] struct {
	// Out holds the bytes for Postgres.
	Out bytepool.Queue

	requests   []Request[N] // from index first on
	first      int
	boundaries int
	inBatch    bool
	unflushed  bool // Postgres may be holding replies back
}

// Send writes a message. If Postgres answers it, Expect must follow.
func (p *Pipeline[N]) Send(kind byte, parts ...string) {
	tail := p.Out.Tail()
	*tail = wire.Append(*tail, kind, parts...)
}

// Expect queues the request that was just written.
func (p *Pipeline[N]) Expect(r Request[N]) {
	if p.first > 0 && len(p.requests) == cap(p.requests) {
		p.requests, p.first = slices.Delete(p.requests, 0, p.first), 0
	}
	p.requests = append(p.requests, r)
	if r.IsBoundary() {
		p.boundaries++
	}
	p.inBatch, p.unflushed = !r.IsBoundary(), !r.IsBoundary()
}

// Pending returns the requests, oldest first. It is valid until the pipeline changes.
func (p *Pipeline[N]) Pending() []Request[N] { return p.requests[p.first:] }

// Boundaries counts the ReadyForQuery messages that are expected.
func (p *Pipeline[N]) Boundaries() int { return p.boundaries }

// InBatch reports whether extended-protocol messages may have left a transaction open for a Sync to end.
func (p *Pipeline[N]) InBatch() bool { return p.inBatch }

// OwesClient reports whether any pending request is the client's.
func (p *Pipeline[N]) OwesClient() bool {
	return slices.ContainsFunc(p.Pending(), func(r Request[N]) bool { return !r.Hidden })
}

// Pop removes the oldest request.
func (p *Pipeline[N]) Pop() {
	if p.requests[p.first].IsBoundary() {
		p.boundaries--
	}
	p.requests[p.first] = Request[N]{}
	p.first++
	if p.first == len(p.requests) {
		p.requests, p.first = p.requests[:0], 0
	}
}

// HideRest keeps the replies to all pending requests from the client.
func (p *Pipeline[N]) HideRest() {
	for i := range p.Pending() {
		p.Pending()[i].Hidden = true
	}
}

// Flush asks Postgres for the replies that it holds back.
func (p *Pipeline[N]) Flush() {
	if p.unflushed && len(p.Pending()) > 0 {
		p.Send('H')
		p.unflushed = false
	}
}

// EndCopy records the end of COPY data, during which Postgres has ignored Flush.
func (p *Pipeline[N]) EndCopy() { p.unflushed = p.inBatch }

// Skip drops the requests that an error has voided, and shows each to skipped in the order in which they were sent.
func (p *Pipeline[N]) Skip(skipped func(*Request[N])) {
	voided := p.Pending()
	if at := slices.IndexFunc(voided, func(r Request[N]) bool { return r.Kind == 'S' }); at >= 0 {
		voided = voided[:at]
	}
	for _, r := range slices.Backward(voided) {
		if r.Hooks != nil && r.Hooks.Undo != nil {
			r.Hooks.Undo()
		}
	}
	for range len(voided) {
		skipped(&p.Pending()[0])
		p.Pop()
	}
}
