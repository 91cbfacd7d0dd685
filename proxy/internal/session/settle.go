package session

import (
	"errors"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// settle holds the steps that precede a ReadyForQuery outside a transaction, and sends it.
func (s *Session) settle() outcome {
	if s.backend != nil {
		if o := s.settleBackend(); o != done {
			return o
		}
	}
	if o := s.notifier.settleChannels(); o != done {
		return o
	}
	if s.backend != nil && s.Pinned() == "" {
		s.giveBack()
	}
	if s.tx.begun = false; s.tx.effects.Has(sqlscan.DefinesFunctions) {
		// Whatever learns of the DDL from this client then finds the catalog up to date.
		s.tx.effects = 0
		s.host.AwaitCatalog()
		return s.await(forCatalog)
	}
	if o := s.notifier.deliverDue(); o != done {
		return o
	}
	s.sendReady()
	s.tx = transaction{status: txIdle}
	if s.inbox.Outdate(); s.inbox != nil && s.channels.Len() == 0 {
		s.inbox.Close()
		s.inbox = nil
	}
	return done
}

// settleBackend holds the steps after which the backend is quiet, and all is known that the transaction has left on it.
func (s *Session) settleBackend() outcome {
	b := s.backend
	if b.cancels > 0 || s.drain() != done {
		return forReplies
	}
	if b.cache.Shared() > s.config.StatementCache { // a pipeline was answered after its last Parse had made room
		b.trim(s.config.StatementCache)
		return s.drain()
	}
	if !s.tx.begun {
		return done
	}
	if o := s.readBack(); o != done {
		return o
	}
	s.announceDDL()
	s.report(b.parameters)
	return done
}

// readBack is the step after which the session knows what its transaction has left behind.
func (s *Session) readBack() outcome {
	b := s.backend
	if o := s.restoreSettings(note{}); o != done {
		return o
	}
	if s.settings.Observe(b.parameters) {
		s.config.Pool.greetings.clear()
	}
	if s.followEffects(); !s.mustReadBack() {
		s.settings.Commit()
		return done
	}
	if s.tx.retries > maxRetries {
		return done
	}
	if statements := s.settings.Show(); len(statements) > 0 {
		return s.ask(statements, func(rows [][]string, _ error) {
			s.Counts.ReadBacks++
			for _, learned := range s.settings.Shown(rows, s.sameInBothEncodings) {
				if !s.tx.mixed {
					s.config.Pool.known.put(learned.Name, learned.Value)
				}
			}
		})
	}
	if !s.settings.NeedsReadBack() && !s.pins.Suspicious() && !s.channels.Opaque() {
		before := s.settings.Current()
		s.settings.Commit()
		b.settings = s.settings.Current()
		s.checkSettings(before)
		return done
	}
	s.tx.retries++
	s.Counts.ReadBacks++
	return s.ask(slices.Concat(s.settings.ReadBack(), s.pins.ReadBack(), s.channels.ReadBack()), func(rows [][]string, err error) {
		if err == nil && len(rows) == 0 {
			err = errors.New("the answer was empty")
		}
		switch {
		case err == nil:
			s.adopt(rows)
		case s.tx.retries <= maxRetries: // a cancel or a timeout of the client's can hit its first statement
		case s.channels.Opaque() || s.phase == starting:
			s.disconnect(StateLost, wire.Errorf("08006", "the session's state could not be read: %s", messageOf(err)))
		default:
			s.pins.Pin(pins.Doubt) // the suspicions stay, so the next transaction tries again
			s.settings.MayChangeAny()
		}
	})
}

func (s *Session) adopt(rows [][]string) {
	b, before := s.backend, s.settings.Current()
	reading := s.settings.Adopt(rows)
	if reading.Borrowed && s.phase != starting {
		s.pins.Pin(pins.Setting)
	}
	b.settings = reading.Backend
	s.checkSettings(before)
	s.channels.Adopt(reading.Others)
	found := s.pins.Adopt(reading.Others, func(name string) bool { return b.cache.Named(name) != nil })
	b.usedTemp = b.usedTemp || found.UsedTemp
	for _, name := range b.cache.Names() {
		if found.Statements != nil && !found.Statements[name] && s.scanner.encodings.Same(name) {
			s.dropStatement(name) // a DEALLOCATE that the scanner could not follow
		}
	}
}
