package session

import (
	"cmp"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// Session is one client's session. Its own methods take the events and the replies, and run the phases.
type Session struct {
	relay
	notifier  notifier
	preparer  preparer
	forwarder forwarder
}

// New returns a session. Its first event is Advance.
func New(host Host, config Config) *Session {
	s := &Session{relay: relay{host: host, ledger: ledger{
		config: config, announcer: host, tx: transaction{status: txIdle},
		statements: prepared.NewClient[sqlscan.Result](config.Texts, config.Statements),
	}}}
	s.notifier, s.preparer = notifier{&s.relay}, preparer{&s.relay}
	s.forwarder = forwarder{&s.relay, s.notifier, s.preparer}
	return s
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
		s.notifier.deliver()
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
		s.notifier.yieldBackend()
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

// readRequests returns how many bytes it used.
func (s *Session) readRequests(data []byte) (used int) {
	in := &s.in
	in.blocked = false
	s.followCatalog()
	for s.phase < leaving {
		rest := data[used:]
		if in.rest.remaining > 0 {
			if len(rest) == 0 {
				break
			}
			used += s.streamRequest(rest)
			continue
		}
		o := s.proceed()
		if len(rest) < wire.HeaderSize || s.phase >= leaving {
			break
		}
		if err := wire.CheckClientHeader(wire.Header(rest)); err != nil {
			if in.blocked = o != done || in.copy == notCopying && s.drain() != done; !in.blocked {
				s.disconnect(ProtocolViolation, wire.Errorf("08P01", "%v", err))
			}
			break
		}
		m, enough := cutMessage(rest)
		if !enough {
			break
		}
		if in.rest.forward = false; o == done {
			o = s.forwarder.handle(&m)
		}
		if o == failed && s.phase == relaying {
			o = s.forwarder.handle(&m) // which now refuses it
		}
		if in.blocked = o != done; in.blocked {
			break
		}
		used += len(m.frame)
		in.consume(&m)
	}
	return used
}

func (s *Session) streamRequest(data []byte) int {
	rest := &s.in.rest
	data = data[:min(len(data), rest.remaining)]
	rest.remaining -= len(data)
	if s.scanner.stream(data, rest.remaining == 0); rest.forward {
		s.backend.Out.Append(data)
	}
	return len(data)
}

// FeedPassed ends a Feed.Listen. It must be called at that place in the stream.
func (s *Session) FeedPassed(err error) {
	if s.waiting == forFeed {
		s.notifier.passed(err)
		s.Advance()
	}
}
