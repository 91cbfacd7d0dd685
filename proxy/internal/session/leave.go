package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
)

// checkEnd closes a client that has hung up, once its messages have run, or one that was told to go.
func (s *Session) checkEnd() {
	switch in := &s.in; {
	case s.phase >= leaving || in.blocked:
	case s.mustEnd() && s.phase == relaying && !s.tx.begun && s.tx.batch == noBatch:
		s.disconnect(s.ending.reason, s.ending.err)
	case in.ended && (in.rest.remaining > 0 || in.copy != notCopying || s.phase != settling && s.drain() == done):
		s.disconnect(ClientLeft, nil)
	}
}

// leave gives the backend back with nothing of the client's on it, or closes it.
func (s *Session) leave() {
	s.in.unread.Reset()
	if b := s.backend; b != nil {
		dirty := s.tx.status != txIdle || s.tx.effects != 0 || s.mustReadBack() || b.listens || s.Pinned() != ""
		switch {
		case b.OwesClient() || s.in.rest.remaining > 0:
			s.release(Abort)
		case b.InBatch() || b.fatal != nil || b.cancels > 0 || s.pins.Held()&pins.BeyondScrub != 0:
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
	s.statements.Clear()
	s.in.confirm()
	s.phase = finished
	s.host.Finished()
}

// clean scrubs the backend, and then gives it back.
func (s *Session) clean() {
	b, mayHaveSlot := s.backend, s.pins.Possible()&pins.Slot != 0
	b.usedTemp = b.usedTemp || s.pins.Possible()&pins.Temp != 0
	check := func(_ [][]string, err error) { b.mustClose = b.mustClose || err != nil }
	if s.tx.status != txIdle {
		b.Ask([]string{"ROLLBACK"}, check)
	}
	b.Ask([]string{pins.Scrub}, check)
	// Only the end of the backend drops a temporary replication slot.
	var slots pins.State
	if mayHaveSlot {
		slots.MayCreate(pins.Slot)
	}
	b.Ask(append(settings.Unhindered(b.parameters), slots.ReadBack()...), func(rows [][]string, err error) {
		slots.Adopt(rows, nil)
		b.scrubbed()
		b.edition, b.listens, b.mustClose = ranNothing, false, b.mustClose || err != nil || slots.Held() != 0
		s.release(Reuse)
	})
}
