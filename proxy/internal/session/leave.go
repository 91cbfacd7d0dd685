package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
)

// checkEnd closes a client that has hung up, once its messages have run, or one that was told to go.
func (s *Session) checkEnd() {
	switch in := &s.in; {
	case s.phase >= leaving || in.Blocked():
	case s.mustEnd() && s.phase == relaying && s.tx.Fresh():
		s.disconnect(s.ending.reason, s.ending.err)
	case in.Ended() && (in.Streaming() || in.Copy() != input.NotCopying || s.phase != settling && s.drain() == done):
		s.disconnect(ClientLeft, nil)
	}
}

// leave gives the backend back with nothing of the client's on it that could keep others waiting, or closes it.
func (s *Session) leave() {
	s.in.Drop()
	if b := s.backend; b != nil {
		dirty := s.tx.Status() != txn.Idle || s.tx.Effects() != 0 || s.client.MustReadBack() || b.Listens() || s.Pinned() != ""
		switch {
		case b.OwesClient() || s.in.Streaming():
			s.release(Abort)
		case b.InBatch() || b.fatal != nil || b.cancels > 0 || b.Revealed() || s.tx.Moving() || s.client.Pins.Held()&pins.BeyondScrub != 0:
			s.release(Discard)
		case b.drain() != done:
			return
		case dirty:
			s.clean()
			return
		default:
			s.release(Reuse)
		}
	}
	s.client.Statements.Clear()
	s.in.Unguard()
	s.phase = finished
	s.host.Finished()
}

// clean scrubs the backend, and then gives it back.
func (s *Session) clean() {
	b, possible := s.backend, s.client.Pins.Possible()
	if possible&pins.Temp != 0 {
		b.UsedTemp()
	}
	check := func(_ [][]string, err error) { b.SpoilIf(err) }
	if s.tx.Status() != txn.Idle {
		s.client.MayUndo()
		b.Ask([]string{"ROLLBACK"}, check)
	}
	if b.MayDefer() {
		b.Ask([]string{"SET default_transaction_deferrable TO off"}, check)
	}
	b.Ask([]string{backend.DiscardAll}, check)
	// Only the end of the backend drops a temporary replication slot.
	var slots pins.State
	slots.MayCreate(possible & pins.Slot)
	b.Ask(append(settings.Unhindered(b.Parameters()), slots.ReadBack()...), func(rows [][]string, err error) {
		slots.Adopt(rows, nil)
		b.DiscardedAll()
		b.SetListens(false)
		if err != nil || slots.Held() != 0 {
			b.Spoil()
		}
		s.release(Reuse)
	})
}
