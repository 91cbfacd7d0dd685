package session

import (
	"errors"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// settle holds the steps that precede a ReadyForQuery outside a transaction, and sends it.
func (s *Session) settle() outcome {
	notifier := &s.forwarder.notifier
	s.current = false
	if s.backend != nil {
		if o := s.settleBackend(); o != done {
			return o
		}
	}
	if o := notifier.settleChannels(); o != done {
		return o
	}
	if s.backend != nil && s.Pinned() == "" {
		s.giveBack()
	}
	s.tx.Detach()
	if s.tx.Effects().Has(sqlscan.DefinesFunctions) {
		// Whatever learns of the DDL from this client then finds the catalog up to date.
		s.tx.Dealt(s.tx.Effects())
		s.host.AwaitCatalog()
		return s.await(forCatalog)
	}
	if o := notifier.deliverDue(); o != done {
		return o
	}
	s.sendReady()
	s.tx.End()
	notifier.settled()
	return done
}

// settleBackend holds the steps after which the backend is quiet, and all is known that the transaction has left on it.
func (s *Session) settleBackend() outcome {
	b := s.backend
	if b.cancels > 0 || s.drain() != done {
		return forReplies
	}
	if b.Cache.Shared() > s.config.StatementCache { // a pipeline was answered after its last Parse had made room
		b.trim(s.config.StatementCache)
		return s.drain()
	}
	if !s.tx.Begun() {
		return done
	}
	if o := s.readBack(); o != done {
		return o
	}
	b.Settled(s.config.Catalog.Peek())
	s.client.AnnounceDDL()
	s.report(b.Parameters())
	return done
}

// readBack is the step after which the session knows what its transaction has left behind.
func (s *Session) readBack() outcome {
	if o := s.restoreSettings(note{}); o != done {
		return o
	}
	c, before := &s.client, s.client.Settings.Current()
	c.Ended()
	if !c.MustReadBack() {
		c.Settings.Commit()
		return done
	}
	if s.tx.GaveUp() {
		return done
	}
	if statements := c.Settings.Show(); len(statements) > 0 {
		s.Counts.ReadBacks++
		return s.ask(statements, func(rows [][]string, _ error) { c.Shown(rows) })
	}
	statements := c.ReadBack()
	if len(statements) == 0 {
		c.Commit()
		s.checkSettings(before)
		return done
	}
	s.tx.Retry()
	s.Counts.ReadBacks++
	return s.ask(statements, func(rows [][]string, err error) {
		if err == nil && len(rows) == 0 {
			err = errors.New("the answer was empty")
		}
		switch {
		case err == nil:
			c.Adopt(rows, s.phase == starting)
			s.checkSettings(before)
			if s.tx.GaveUp() && c.MustReadBack() {
				c.Doubt()
			}
		case !s.tx.GaveUp(): // a cancel or a timeout of the client's can hit its first statement
		case c.Channels.Opaque() || s.phase == starting:
			s.disconnect(StateLost, wire.Errorf("08006", "the session's state could not be read: %s", messageOf(err)))
		default:
			c.Doubt()
		}
	})
}
