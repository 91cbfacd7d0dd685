package session

// settlement marks the steps that run only once between two transactions.
type settlement struct {
	probed           bool
	functionsChecked bool
	claimsChecked    bool
	cut              cutState
	batches          int // forwarded since
}

// mustSettle reports whether the next ReadyForQuery outside a transaction has work to do, for which the backend must be quiet.
func (s *Session) mustSettle() bool {
	return s.feed != nil || s.effects != 0 || s.statementsChanged || s.backend.listens || s.backend.cancels > 0
}

// settle does what precedes a ReadyForQuery outside a transaction, and then sends it.
func (s *Session) settle() {
	if b := s.backend; b != nil {
		if s.request.remaining > 0 || b.cancels > 0 || !s.drain() || s.busy && (!s.readState() || !s.applySettings(nil)) {
			return
		}
		if len(b.cache) > s.config.StatementCache { // a pipeline was answered after its last Parse had made room
			b.trim(s.config.StatementCache)
			b.inBatch = false // Close starts no transaction and cannot fail
			s.drain()
			return
		}
		if b.known == nil {
			b.known = b.parameters
		}
		if s.busy {
			s.reportParameters()
		}
	}
	if !s.settleChannels() {
		return
	}
	if s.backend != nil && s.Pinned() == "" {
		s.release(Reuse)
	}
	s.busy, s.erred = false, false
	if !s.deliverDue() {
		return
	}
	s.sendReady()
	s.phase, s.settlement, s.barrier = relaying, settlement{}, barrierDue
	if s.closeUnusedFeed(); s.ending != nil {
		s.disconnect(s.ending.reason, s.ending.err)
	}
}
