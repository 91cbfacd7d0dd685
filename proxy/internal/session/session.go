package session

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/wire"
)

// Session is one client's session. Its own methods take the events and the replies, and run the phases.
type Session struct {
	relay
	forwarder forwarder
	// typesAwaited is set once the login has waited for the catalog.
	typesAwaited bool
}

// New returns a session. Its first event is Advance.
func New(host Host, config client.Config) *Session {
	s := &Session{relay: relay{host: host, config: config}}
	s.tx.End()
	s.client = client.New(&s.config, &s.tx)
	s.forwarder = forwarder{relay: &s.relay, notifier: notifier{relay: &s.relay}, preparer: preparer{relay: &s.relay}}
	return s
}

// Advance does whatever can be done. The host also calls it when the client's
// socket has room again and when the feed has news.
func (s *Session) Advance() { s.FromClient(nil) }

// FromClient takes bytes from the client, and keeps those it cannot use yet.
func (s *Session) FromClient(data []byte) {
	if s.phase < leaving {
		s.in.Read(data, s.readRequests)
	}
	if s.phase < leaving {
		s.forwarder.notifier.deliver()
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
			s.phase = relaying
			if s.mustEnd() {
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

// readRequests returns how many bytes it used.
func (s *Session) readRequests(data []byte) (used int) {
	s.client.FollowCatalog()
	for s.phase < leaving {
		rest := data[used:]
		if s.in.Streaming() {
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
			if o != done || s.in.Copy() == input.NotCopying && s.drain() != done {
				s.in.Block()
			} else {
				s.disconnect(ProtocolViolation, wire.Errorf("08P01", "%v", err))
			}
			break
		}
		m, enough := input.Cut(rest)
		if !enough && (s.tx.Skipping() || s.in.Refusal() != nil) && m.Size > input.TinyWindow {
			m, enough = input.CutShort(rest), true
		}
		if !enough {
			s.awaitRoom(o, len(rest))
			break
		}
		s.in.Forward(false)
		if o == done {
			o = s.forwarder.handle(&m)
		}
		if o == failed && s.phase == relaying {
			o = s.forwarder.handle(&m) // which now refuses it
		}
		if o != done {
			s.in.Block()
			break
		}
		used += len(m.Frame)
		s.forwarder.consume(&m)
	}
	return used
}

// awaitRoom follows the start of a long message. While memory is scarce, only a client that has a backend may send the rest.
func (s *Session) awaitRoom(proceeded outcome, unread int) {
	if unread < input.TinyWindow || s.backend != nil || !s.host.MemoryIsScarce() {
		return
	}
	if proceeded != done || s.acquire(Want{Client: s.client.Profile(backend.Transaction, nil)}) != done {
		s.in.Block()
	}
}

func (s *Session) streamRequest(data []byte) int {
	data = s.in.Stream(data)
	s.client.ScanRest(data, !s.in.Streaming())
	if s.in.Forwarding() {
		s.backend.Out.Append(data)
	}
	return len(data)
}

// ClientEnded reports that no more bytes will come. What was received whole still runs, as on Postgres.
func (s *Session) ClientEnded() {
	s.in.End()
	s.Advance()
}

// Attach gives the session the backend that it waits for. Nil makes it ask again.
func (s *Session) Attach(b *Backend) {
	s.resume(forBackend)
	if b != nil {
		s.attach(b)
	}
	s.Advance()
}

// AcquireFailed ends the wait for a backend. The message that waited fails, or
// the whole session if Postgres refuses the role or the database for good.
func (s *Session) AcquireFailed(err error, permanent bool) {
	s.resume(forBackend)
	switch {
	case s.phase == starting:
		s.refuseLogin(err)
	case permanent:
		s.disconnect(BackendLost, err)
	default:
		s.in.Refuse(err)
	}
	s.Advance()
}

// CatalogRead ends a Host.AwaitCatalog or a Host.AwaitTypes.
func (s *Session) CatalogRead() {
	if s.resume(forCatalog) {
		s.Advance()
	}
}

// FeedPassed ends a Feed.Listen. It must be called at that place in the stream.
func (s *Session) FeedPassed(err error) {
	if s.resume(forFeed) {
		s.forwarder.notifier.passed(err)
		s.Advance()
	}
}

// Signalled ends a Host.Signal. The role is that of the client's login.
func (s *Session) Signalled(role string, found bool) {
	if s.resume(forSignal) {
		s.forwarder.signal.answered(role, found)
		s.Advance()
	}
}

// Wake follows Host.WakeAfter.
func (s *Session) Wake() {
	switch {
	case s.backend == nil:
	case s.waiting == forFeed:
		s.forwarder.notifier.yieldBackend()
	case s.phase == relaying && s.tx.Fresh() && s.backend.quiet() && s.Pinned() == "":
		s.release(Reuse) // the moment after a transaction is over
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
	case s.phase != relaying || s.tx.Moving():
		return nil
	case b != nil && (b.OwesClient() || s.in.Streaming()):
		b.beginCancel()
		return b
	case s.in.Blocked():
		// Postgres has not seen the message yet, so the cancel is ours to carry out.
		if s.waiting == forCatalog || (s.waiting == forBackend || s.waiting == forReplay) && s.host.StopWaiting() {
			s.resume(s.waiting)
		}
		s.in.Refuse(errCanceled)
		// What was sent on its behalf may be waiting for a lock.
		if b != nil && len(b.Pending()) > 0 {
			b.beginCancel()
			return b
		}
		s.Advance()
	}
	return nil
}

// Cancelled ends what Cancel began. Unless Postgres confirmed the request, it may yet arrive.
func (s *Session) Cancelled(b *Backend, confirmed bool) {
	if b != s.backend {
		return
	}
	b.cancels--
	if !confirmed {
		b.Spoil()
	}
	s.Advance()
}

// Backend returns the session's backend, or nil. The host writes and resets its Out after each call.
func (s *Session) Backend() *Backend { return s.backend }

// Saturated reports whether the host should stop reading from the client.
func (s *Session) Saturated() bool {
	unread := len(s.in.Unread())
	return s.in.Blocked() && (unread >= input.SmallWindow || unread >= input.TinyWindow && s.host.MemoryIsScarce())
}

// Memory returns what its buffers take, and what it keeps for longer.
func (s *Session) Memory() (buffered, kept int) {
	return s.in.Held() + s.Out.Cap(), s.client.Statements.Unnamed.Kept()
}

// IdleInTransaction reports whether the session holds a transaction open while it waits for the client.
func (s *Session) IdleInTransaction() bool {
	return s.phase == relaying && s.tx.Status() != txn.Idle && s.backend != nil && !s.backend.OwesClient() && !s.in.Blocked()
}

// IdleSessionTimeout returns the client's idle_session_timeout while it is idle outside a transaction, and otherwise 0.
func (s *Session) IdleSessionTimeout() time.Duration {
	if s.phase != relaying || s.tx.Begun() || s.in.Blocked() {
		return 0
	}
	return s.client.Settings.Traits().IdleTimeout
}

// MayHoldLocks reports whether a session that outlived its client would keep others
// waiting beyond its transaction, or for a transaction that can only be rolled back.
func (s *Session) MayHoldLocks() bool {
	doomed := s.tx.Status() != txn.Idle && !s.tx.EndsBlock() && len(s.in.Unread()) == 0
	return doomed || s.Pinned() != "" || s.client.Pins.Suspicious()
}

// Activity is what a session does, as the state in pg_stat_activity would say it.
type Activity uint8

// The activities.
const (
	Idle Activity = iota
	Running
	IdleInBlock
)

// Activity counts a statement that waits for a backend as running.
func (s *Session) Activity() Activity {
	switch {
	case s.in.Blocked() || s.backend != nil && s.backend.OwesClient():
		return Running
	case s.tx.Status() != txn.Idle:
		return IdleInBlock
	case s.tx.Begun():
		return Running
	}
	return Idle
}

// ApplicationName is known even while the login waits for a backend.
func (s *Session) ApplicationName() string {
	for _, setting := range slices.Backward(s.config.Settings) { // those of the start-up packet, until the login ends
		if strings.EqualFold(setting.Name, "application_name") {
			return setting.Value
		}
	}
	return s.client.Settings.Parameter("application_name")
}

// Summary is a session as the admin console shows it.
type Summary struct {
	ApplicationName           string
	Busy                      bool
	Channels, Lag, Statements int
}

// Summary describes the session.
func (s *Session) Summary() Summary {
	c := &s.client
	summary := Summary{ApplicationName: s.ApplicationName(), Busy: s.tx.Begun(), Channels: c.Channels.Len(), Statements: c.Statements.Len()}
	if s.inbox != nil {
		summary.Lag = s.inbox.Lag()
	}
	return summary
}
