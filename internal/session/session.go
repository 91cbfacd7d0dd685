package session

import (
	"cmp"
	"math"
	"strconv"
	"time"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/internal/socket/bytepool"
	"github.com/pgherald/pgherald/wire"
)

type phase uint8

const (
	starting phase = iota // the client awaits its first ReadyForQuery
	relaying
	settling // a transaction has ended, and its ReadyForQuery is held back
	leaving  // the client is gone; its backend is being cleaned
	finished
)

// waiting is the event, other than a backend's reply, without which nothing goes on.
type waiting uint8

const (
	forNothing waiting = iota
	forBackend
	forFeed
	forEnd // of the backend's connection, behind its FATAL
)

// The transaction states of ReadyForQuery.
const (
	idle   = 'I'
	failed = 'E'
)

// maxRetries bounds how many backends in a row may turn out to be unusable before the client is told.
const maxRetries = 3

// Session is one client's session.
type Session struct {
	// Out holds the bytes for the client. The host writes and resets it after each call.
	Out bytepool.Queue
	// Queries and Transactions count up; the host may reset them.
	Queries, Transactions uint32

	host      Host
	config    Config
	processID uint32
	phase     phase
	waiting   waiting
	status    byte // of the last ReadyForQuery
	// busy is set from when a message is forwarded until the transaction is over.
	busy bool
	// ending, once set, closes the client as soon as it is not busy.
	ending *ending
	fatal  error // of the backend, already passed on

	backend *Backend
	last    lease // the previous one
	retries int
	cleaned bool // the backend has been reset behind a client that left

	requests
	scanner sqlscan.Scanner
	state
	prepared
	listening
}

type ending struct {
	reason Reason
	err    error
}

// New returns a session. Its first event is Advance.
func New(host Host, config Config) *Session {
	return &Session{host: host, config: config, status: idle}
}

// Advance does whatever can be done. The host also calls it when the client's
// socket has room again and when the feed has news.
func (s *Session) Advance() { s.FromClient(nil) }

// FromClient takes bytes from the client, and keeps those it cannot use yet.
func (s *Session) FromClient(data []byte) {
	if s.phase >= leaving {
		s.leave()
		return
	}
	if s.in.Len() == 0 {
		s.in.Append(data[s.readRequests(data):])
	} else {
		s.in.Append(data)
		s.in.Discard(s.readRequests(s.in.Bytes()))
	}
	if s.phase < leaving {
		s.deliver()
		s.checkEnd()
	}
	if s.phase >= leaving {
		s.in.Reset()
		s.leave()
	}
}

// ClientEnded reports that no more bytes will come. What was received whole still runs, as on Postgres.
func (s *Session) ClientEnded() {
	s.ended = true
	s.Advance()
}

// Attach gives the session the backend that it waits for. Nil makes it ask again.
func (s *Session) Attach(b *Backend) {
	if s.waiting = forNothing; b != nil {
		s.attach(b)
	}
	s.Advance()
}

// AcquireFailed ends the wait for a backend. The message that waited fails, or
// the whole session if Postgres refuses the role or the database for good.
func (s *Session) AcquireFailed(err error, permanent bool) {
	s.waiting = forNothing
	switch {
	case s.phase == starting:
		s.disconnect(LoginFailed, err)
	case permanent:
		s.disconnect(BackendLost, err)
	default:
		s.refusal = err
	}
	s.Advance()
}

// BackendEnded reports that the backend's connection is gone.
func (s *Session) BackendEnded(cause error) {
	s.loseBackend(cmp.Or(s.fatal, error(wire.Errorf("08006", "the connection to Postgres was lost: %v", cause))))
	s.Advance()
}

// Close disconnects the client now. The error, if any, is sent as FATAL.
// A second call gives up on cleaning the backend.
func (s *Session) Close(reason Reason, err error) {
	if s.phase == leaving && s.backend != nil {
		s.release(Abort)
	}
	s.disconnect(reason, err)
	s.Advance()
}

// CloseWhenIdle disconnects the client once its transaction is over.
func (s *Session) CloseWhenIdle(reason Reason, err error) {
	s.ending = &ending{reason, err}
	s.Advance()
}

// Cancel handles a cancel request. If it returns a backend, the host sends it a
// cancel request and then calls Cancelled; until then no one else can get it.
func (s *Session) Cancel() *Backend {
	b := s.backend
	switch {
	case s.phase != relaying:
		return nil
	case b != nil && (b.owesClient() || s.request.remaining > 0):
		b.cancels++
		return b
	case s.blocked:
		// Postgres has not seen the message yet, so the cancel is ours to carry out.
		if s.waiting == forBackend && s.host.StopWaiting() {
			s.waiting = forNothing
		}
		s.refusal = wire.Errorf("57014", "canceling statement due to user request")
		// What was sent on its behalf may be waiting for a lock. Settings never do, and must not fail.
		if b != nil && len(b.pending()) > 0 && b.settings.equal(s.settings) {
			b.cancels++
			return b
		}
		s.Advance()
	}
	return nil
}

// Cancelled ends what Cancel began. Unless Postgres confirmed the request, it may yet arrive.
func (s *Session) Cancelled(b *Backend, confirmed bool) {
	if b == s.backend {
		b.cancels--
		b.doubtful = b.doubtful || !confirmed
		s.Advance()
	}
}

// Backend returns the session's backend, or nil. The host writes and resets its Out after each call.
func (s *Session) Backend() *Backend { return s.backend }

// Saturated reports whether the host should stop reading from the client.
func (s *Session) Saturated() bool { return s.blocked && s.in.Len() >= smallWindow }

// IdleInTransaction reports whether the session holds a transaction open while it waits for the client.
func (s *Session) IdleInTransaction() bool {
	return s.phase == relaying && s.status != idle && s.backend != nil && !s.backend.owesClient() && !s.blocked
}

// IdleSessionTimeout returns the client's idle_session_timeout while it is idle outside a transaction, and otherwise 0.
func (s *Session) IdleSessionTimeout() time.Duration {
	if s.phase != relaying || s.busy || s.blocked {
		return 0
	}
	value, found := s.settings.get("idle_session_timeout")
	if !found {
		return 0
	}
	count, _ := strconv.Atoi(value) // as pg_settings has it
	return time.Duration(count) * time.Millisecond
}

// MayHoldLocks reports whether a session that outlived its client would keep others
// waiting beyond its transaction, or for a transaction that can only be rolled back.
func (s *Session) MayHoldLocks() bool {
	doomed := s.status != idle && !s.mayCommit && s.in.Len() == 0
	return doomed || s.Pinned() != "" || s.effects.Has(sqlscan.Pins)
}

// Summary is a session as the admin console shows it.
type Summary struct {
	ApplicationName           string
	Busy                      bool
	Channels, Lag, Statements int
}

// Summary describes the session.
func (s *Session) Summary() Summary {
	summary := Summary{Busy: s.busy, Channels: len(s.channels), Statements: len(s.statements)}
	summary.ApplicationName, _ = s.parameters.get("application_name")
	if s.feed != nil {
		summary.Lag = s.feed.Lag()
	}
	return summary
}

// acquire is the step that obtains a backend.
func (s *Session) acquire() bool {
	if s.backend == nil {
		b := s.host.Acquire()
		if b == nil {
			s.waiting = forBackend
			return false
		}
		s.attach(b)
	}
	return true
}

func (s *Session) attach(b *Backend) {
	s.backend = b
	if s.last != (lease{b, b.leases}) {
		b.changeClient()
	}
	b.leases++
}

func (s *Session) release(fate Fate) {
	b := s.backend
	if fate == Reuse && (b.doubtful || b.in.Len() > 0 || b.reply.remaining > 0 || b.Out.Len() > 0) {
		fate = Discard
	}
	if s.request.remaining > 0 && s.request.forward {
		fate, s.request.forward = Abort, false // even a Terminate would be read as part of the message
	}
	if s.feed != nil {
		s.feed.SetOwn(0, 0)
	}
	s.backend, s.last = nil, lease{b, b.leases}
	s.host.Release(fate)
}

func (s *Session) canChangeBackend() bool {
	return s.phase <= relaying && !s.busy && s.Pinned() == "" && s.retries < maxRetries
}

// handleFatal passes on all that a dying backend has to say, if the client is to die with it.
func (s *Session) handleFatal(frame []byte) {
	err := decodeError(frame[wire.HeaderSize:])
	if s.canChangeBackend() || s.phase >= leaving {
		s.loseBackend(err)
		return
	}
	s.pass(frame)
	s.fatal, s.busy, s.waiting, s.backend.reply = err, true, forEnd, stream{math.MaxInt, true}
}

// handleUnaskedNotice treats the warning by which a backend announces a crash as its end,
// so that no client is told that its connection terminates and then keeps it.
func (s *Session) handleUnaskedNotice(frame []byte) {
	err := decodeError(frame[wire.HeaderSize:])
	crashed := err.Code == "57P01" || err.Code == "57P02"
	if !crashed || !s.canChangeBackend() {
		s.passReply(frame)
	}
	if crashed {
		s.loseBackend(err)
	}
}

// loseBackend moves on to another backend if nothing of the client's was on this one.
func (s *Session) loseBackend(err error) {
	switch {
	case s.backend == nil:
	case s.canChangeBackend():
		s.retries++
		s.release(Discard)
		s.barrier = barrierDue
	default:
		s.disconnect(BackendLost, err)
		s.release(Discard)
	}
}
