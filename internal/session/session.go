package session

import (
	"cmp"
	"time"

	"github.com/pgherald/pgherald/internal/session/channels"
	"github.com/pgherald/pgherald/internal/session/pins"
	"github.com/pgherald/pgherald/internal/session/prepared"
	"github.com/pgherald/pgherald/internal/session/settings"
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

// outcome is what a step returns: that it is done, that it has failed, or what it waits for.
type outcome uint8

const (
	done outcome = iota
	// failed means that the client is closed, or that its message is to be answered with input.refusal.
	failed
	forReplies
	forSocket
	// Nothing goes on until the one event that ends each of these.
	forBackend
	forFeed
	forCatalog
	forEnd // of the backend's connection, behind its FATAL
)

// maxRetries bounds how many backends, or read-backs, in a row may fail before the client is told.
const maxRetries = 3

// end terminates a string in a message.
const end = "\x00"

type statement = prepared.Statement[sqlscan.Result]

// Session is one client's session.
type Session struct {
	// Out holds the bytes for the client. The host writes and resets it after each call.
	Out bytepool.Queue
	// Counts go up; the host may reset them.
	Counts Counts

	host      Host
	config    Config
	processID uint32
	phase     phase
	waiting   outcome // forBackend or above, or else done
	// ending, once set, closes the client as soon as no transaction is open and nothing pins it.
	ending *ending

	in        input
	tx        transaction
	backend   *Backend
	last      lease // of the previous backend
	scanner   scanner
	sequences sequenceUse

	settings   settings.Client
	statements prepared.Client[sqlscan.Result]
	pins       pins.State
	channels   channels.Set
	inbox      *channels.Inbox // nil while the client listens on nothing
}

// Counts are what a session has done.
type Counts struct {
	Queries, Transactions, Notifies uint32
	// Answered counts statements that have needed no backend; SettingsApplied, the backends that had others than the client.
	Answered, SettingsApplied, ReadBacks uint32
}

// The transaction states of ReadyForQuery.
const (
	txIdle   = 'I'
	txFailed = 'E'
)

// transaction is what lasts from one ReadyForQuery outside a transaction block to the next that has been settled.
type transaction struct {
	status byte // of the last ReadyForQuery
	batch  batch
	// begun is set once Postgres has been sent something that the client's transaction rests on.
	begun bool
	// hadError is set if an error has come since the last ReadyForQuery.
	hadError bool
	// mixed is set once it has done more than SET and RESET, so that a setting's value may be the work of unseen code.
	mixed bool
	// unanswered is what the messages in flight may do, beyond their effects.
	unanswered unanswered
	// effects are those that no part follows.
	effects      sqlscan.Effects
	batches      int // forwarded
	retries      int
	lateBarriers int
	handover     *channels.Handover
}

// batch is how far the client's extended-protocol messages since its last Sync have come.
type batch uint8

const (
	noBatch batch = iota
	batchOpen
	batchExecuted
)

type unanswered uint8

const (
	changesStatements unanswered = 1 << iota
	endsBlock
)

type ending struct {
	reason Reason
	err    error
}

// New returns a session. Its first event is Advance.
func New(host Host, config Config) *Session {
	return &Session{
		host: host, config: config, tx: transaction{status: txIdle},
		statements: prepared.NewClient[sqlscan.Result](config.Texts, config.Statements),
	}
}

// Advance does whatever can be done. The host also calls it when the client's
// socket has room again and when the feed has news.
func (s *Session) Advance() { s.FromClient(nil) }

// FromClient takes bytes from the client, and keeps those it cannot use yet.
func (s *Session) FromClient(data []byte) {
	if unread := &s.in.unread; s.phase < leaving && unread.Len() == 0 {
		unread.Append(data[s.readRequests(data):])
	} else if s.phase < leaving {
		unread.Append(data)
		unread.Discard(s.readRequests(unread.Bytes()))
	}
	if s.phase < leaving {
		s.deliver()
		s.checkEnd()
	}
	if s.phase == leaving && s.waiting == done {
		s.leave()
	}
}

// proceed is the transition function. It runs the steps of the phase that precedes the client's next message.
func (s *Session) proceed() outcome {
	for s.waiting == done {
		switch s.phase {
		case starting:
			if o := s.start(); o != done {
				return o
			}
			s.phase = settling
		case settling:
			if o := s.settle(); o != done {
				return o
			}
			if s.phase = relaying; s.mustEnd() {
				return s.disconnect(s.ending.reason, s.ending.err)
			}
		case relaying:
			return done
		default:
			return failed
		}
	}
	return s.waiting
}

// await suspends the session until the event that ends that wait.
func (s *Session) await(event outcome) outcome {
	s.waiting = event
	return event
}

// ClientEnded reports that no more bytes will come. What was received whole still runs, as on Postgres.
func (s *Session) ClientEnded() {
	s.in.ended = true
	s.Advance()
}

// Attach gives the session the backend that it waits for. Nil makes it ask again.
func (s *Session) Attach(b *Backend) {
	if s.waiting = done; b != nil {
		s.attach(b)
	}
	s.Advance()
}

// AcquireFailed ends the wait for a backend. The message that waited fails, or
// the whole session if Postgres refuses the role or the database for good.
func (s *Session) AcquireFailed(err error, permanent bool) {
	s.waiting = done
	switch {
	case s.phase == starting:
		s.refuseLogin(err)
	case permanent:
		s.disconnect(BackendLost, err)
	default:
		s.in.refusal = err
	}
	s.Advance()
}

// CatalogRead ends a Host.AwaitCatalog.
func (s *Session) CatalogRead() {
	if s.waiting == forCatalog {
		s.waiting = done
		s.Advance()
	}
}

// Wake follows Host.WakeAfter.
func (s *Session) Wake() {
	switch b := s.backend; {
	case b == nil:
	case s.waiting == forFeed:
		s.yieldBackend()
	case s.phase == relaying && !s.tx.begun && s.tx.batch == noBatch && len(b.Pending()) == 0 && b.cancels == 0 && s.Pinned() == "":
		s.release(Reuse) // the moment after a write is over
	}
}

// BackendEnded reports that the backend's connection is gone.
func (s *Session) BackendEnded(cause error) {
	if b := s.backend; b != nil {
		s.loseBackend(cmp.Or(b.fatal, error(wire.Errorf("08006", "the connection to Postgres was lost: %v", cause))))
	}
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

// CloseWhenIdle disconnects the client once its transaction is over and nothing pins it.
func (s *Session) CloseWhenIdle(reason Reason, err error) {
	s.ending = &ending{reason, err}
	s.Advance()
}

func (s *Session) mustEnd() bool { return s.ending != nil && s.Pinned() == "" }

// Cancel handles a cancel request. If it returns a backend, the host sends it a
// cancel request and then calls Cancelled; until then no one else can get it.
func (s *Session) Cancel() *Backend {
	b := s.backend
	switch {
	case s.phase != relaying:
		return nil
	case b != nil && (b.OwesClient() || s.in.rest.remaining > 0):
		b.cancels++
		return b
	case s.in.blocked:
		// Postgres has not seen the message yet, so the cancel is ours to carry out.
		if s.waiting == forCatalog || s.waiting == forBackend && s.host.StopWaiting() {
			s.waiting = done
		}
		s.in.refusal = errCanceled
		// What was sent on its behalf may be waiting for a lock.
		if b != nil && len(b.Pending()) > 0 {
			b.cancels++
			return b
		}
		s.Advance()
	}
	return nil
}

var errCanceled = wire.Errorf("57014", "canceling statement due to user request")

// Cancelled ends what Cancel began. Unless Postgres confirmed the request, it may yet arrive.
func (s *Session) Cancelled(b *Backend, confirmed bool) {
	if b == s.backend {
		b.cancels--
		b.mustClose = b.mustClose || !confirmed
		s.Advance()
	}
}

// Backend returns the session's backend, or nil. The host writes and resets its Out after each call.
func (s *Session) Backend() *Backend { return s.backend }

// Withholds reports whether Out had better wait for the ReadyForQuery that is soon to follow, so that the client wakes once.
func (s *Session) Withholds() bool {
	return s.phase == settling && (s.waiting == forFeed || s.backend != nil) && s.Out.Len() < 4<<10
}

// Saturated reports whether the host should stop reading from the client.
func (s *Session) Saturated() bool { return s.in.blocked && s.in.unread.Len() >= smallWindow }

// IdleInTransaction reports whether the session holds a transaction open while it waits for the client.
func (s *Session) IdleInTransaction() bool {
	return s.phase == relaying && s.tx.status != txIdle && s.backend != nil && !s.backend.OwesClient() && !s.in.blocked
}

// IdleSessionTimeout returns the client's idle_session_timeout while it is idle outside a transaction, and otherwise 0.
func (s *Session) IdleSessionTimeout() time.Duration {
	if s.phase != relaying || s.tx.begun || s.in.blocked {
		return 0
	}
	return s.settings.Traits().IdleTimeout
}

// Pinned says why the session keeps its backend between transactions, if it does.
func (s *Session) Pinned() string {
	held := s.pins.Held()
	if s.statements.HasResident() {
		held |= pins.Statement
	}
	switch {
	case s.backend == nil:
		return ""
	case s.config.KeepBackend:
		return "session mode"
	case held == 0:
		return ""
	}
	return held.String()
}

// MayHoldLocks reports whether a session that outlived its client would keep others
// waiting beyond its transaction, or for a transaction that can only be rolled back.
func (s *Session) MayHoldLocks() bool {
	doomed := s.tx.status != txIdle && s.tx.unanswered&endsBlock == 0 && s.in.unread.Len() == 0
	return doomed || s.Pinned() != "" || s.pins.Suspicious()
}

// Summary is a session as the admin console shows it.
type Summary struct {
	ApplicationName           string
	Busy                      bool
	Channels, Lag, Statements int
}

// Summary describes the session.
func (s *Session) Summary() Summary {
	summary := Summary{ApplicationName: s.settings.Parameter("application_name"), Busy: s.tx.begun, Channels: s.channels.Len(), Statements: s.statements.Len()}
	if s.inbox != nil {
		summary.Lag = s.inbox.Lag()
	}
	return summary
}
