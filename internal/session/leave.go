package session

import "github.com/pgherald/pgherald/internal/session/sqlscan"

// disconnect closes the client. What becomes of its backend is up to leave.
func (s *Session) disconnect(reason Reason, err error) {
	if s.phase >= leaving {
		return
	}
	// In the middle of another message an error would be read as part of it.
	if b := s.backend; err != nil && (b == nil || b.reply.remaining == 0 || !b.reply.forward) {
		s.sendError("FATAL", err)
	}
	if s.feed != nil {
		s.feed.Close()
		s.feed = nil
	}
	if s.waiting != forBackend || s.host.StopWaiting() {
		s.waiting = forNothing
	}
	if s.phase == starting {
		s.effects = 0 // only the probe was planned
	}
	s.phase = leaving
	s.host.Disconnect(reason, err)
}

// checkEnd closes a client that has hung up, once its messages have run, or one that was told to go.
func (s *Session) checkEnd() {
	switch {
	case s.phase >= leaving:
	case s.ending != nil && s.phase == relaying && !s.busy && !s.batchOpen && !s.blocked:
		s.disconnect(s.ending.reason, s.ending.err)
	case s.ended && !s.blocked && (s.request.remaining > 0 || s.copy != notCopying || s.phase != settling && s.drain()):
		s.disconnect(ClientLeft, nil)
	}
}

// leave gives the backend back with nothing of the client's on it, or closes it.
func (s *Session) leave() {
	if s.phase == finished || s.waiting != forNothing {
		return
	}
	if b := s.backend; b != nil {
		dirty := s.status != idle || s.effects != 0 || b.listens || s.Pinned() != ""
		switch {
		case b.owesClient() || s.request.remaining > 0:
			s.release(Abort)
		case b.inBatch || s.fatal != nil || b.cancels > 0 || s.pins&pinnedByTaint != 0 || s.effects.Has(sqlscan.Taints):
			s.release(Discard)
		case !b.drained():
			return
		case dirty && !s.cleaned:
			s.clean()
			return
		default:
			s.release(Reuse)
		}
	}
	s.phase = finished
	s.host.Finished()
}

func (s *Session) clean() {
	b := s.backend
	check := func(_ [][]string, err error) { b.doubtful = b.doubtful || err != nil }
	if s.status != idle {
		s.ask([]string{"ROLLBACK"}, check)
	}
	s.ask([]string{"DISCARD ALL"}, func(rows [][]string, err error) {
		check(rows, err)
		b.forgetStatements()
		b.settings, b.known, b.listens = nil, b.parameters, false
	})
	s.cleaned = true
}
