package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// maxUnnamedInFlight bounds the text of unnamed statements whose Parse has yet to be answered.
const maxUnnamedInFlight = 4 << 20

// forwardMalformed leaves the error to Postgres, unless the names are merely too long to see.
func (s *forwarder) forwardMalformed(m *input.Message) outcome {
	if !m.Whole() {
		return s.fail(wire.Errorf("42622", "the name of a statement or portal is too long"))
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{})
}

func (s *forwarder) handleParse(m *input.Message) outcome {
	name, rest, named := wire.CutString(m.Body())
	text, types, terminated := wire.CutString(rest)
	if !terminated {
		text, types = rest, nil
	}
	if !named || len(name) > 0 && m.Whole() && !terminated {
		return s.forwardMalformed(m)
	}
	found := s.client.Scan(text, m.Whole() || terminated)
	if len(name) > 0 && s.preparer.canDeferParse(m, name, text, types) {
		return s.preparer.deferParse(client.NewStatement(name, text, types, found))
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	if (!m.Whole() || s.client.Statements.Unnamed.InFlight() > maxUnnamedInFlight) && s.drain() != done {
		return forReplies
	}
	// The columns of EXECUTE are looked up when it is parsed.
	if o := s.preparer.materializeExecuted(m, found); o != done {
		return o
	}
	if len(name) > 0 {
		return s.preparer.parseNamed(m, client.NewStatement(name, text, types, found))
	}
	if s.config.CacheUnnamed && found.Plain() && found.Notifies == 0 && m.Whole() && terminated && found.Configures == 0 && s.preparer.bindCached(m, text, types) {
		return done
	}
	var st *client.Statement // nothing is allocated for a plain one
	body := m.Body()
	if !m.Whole() {
		st, body = s.client.ResidentStatement(""), nil
	} else if len(body) > input.TinyWindow && !s.host.MayKeepStatement() {
		st, body = &client.Statement{Origin: prepared.Resident, Found: found.Clone()}, nil
	} else if client.WorthKeeping(found) {
		st = client.NewStatement(nil, text, types, found)
	}
	s.client.Statements.Unnamed.Sent(st, body)
	return s.forward(m, request{Note: note{statement: st, unnamed: 1 + len(body)}})
}

// resolve holds the steps after which the client's statement exists on the backend,
// under the name returned. That is empty if it is the client's own.
func (s *forwarder) resolve(m *input.Message, name []byte) (st *client.Statement, serverName string, o outcome) {
	_, decided := s.client.Statements.Unnamed.OfBatch()
	if len(name) == 0 && !decided {
		if o := s.drainEarlierBatches(); o != done {
			return nil, "", o
		}
	}
	st = s.client.LookUp(name)
	switch {
	case st == nil || st.Found == nil:
	case m.Kind == 'B':
		o = s.prepareFor(m, s.client.Expand(st.Found))
	default:
		o = s.preparer.materializeExecuted(m, st.Found)
	}
	switch {
	case o != done:
	case len(name) == 0 && !decided:
		s.preparer.restoreUnnamed(m)
	case len(name) > 0 && st != nil:
		serverName, o = s.preparer.prepareOnBackend(m, st)
	}
	return st, serverName, o
}

func (s *forwarder) handleBind(m *input.Message) outcome {
	portal, rest, ok := wire.CutString(m.Body())
	name, rest, alsoOK := wire.CutString(rest)
	if !ok || !alsoOK {
		return s.forwardMalformed(m)
	}
	var found *sqlscan.Result
	if st := s.client.LookUp(name); st != nil {
		found = s.client.Expand(st.Found)
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	st, serverName, o := s.resolve(m, name)
	if o != done {
		return o
	}
	var followed *client.Statement // by Execute
	if st != nil && st.Found != nil {
		if (s.client.HidesChannels(st.Found) || s.client.ListensOnStandby(st.Found)) && st.Origin == prepared.Parsed {
			serverName = s.preparer.parseOnce(m, s.client.Edited(st), st.Types)
		}
		followed = s.client.ExpectBind(st, portal, rest, m.Whole())
		if st.Found.Configures > 0 {
			txn.Opens(&s.tx, st.Text)
		}
	}
	if st != nil && st.Origin == prepared.Resident && len(name) == 0 {
		st.Origin = prepared.Spent
	}
	r := request{Hooks: pipeline.Undoing(s.client.Statements.SetPortal(portal, followed))}
	if serverName == "" {
		return s.forward(m, r)
	}
	r.Note.statement = st
	return s.forwardBind(m, portal, serverName, rest, r)
}

func (s *forwarder) handleDescribe(m *input.Message) outcome {
	target, rest, ok := wire.CutString(m.Body())
	if !ok || len(rest) > 0 || len(target) == 0 || target[0] != 'S' {
		return s.forward(m, request{})
	}
	if s.tx.StillAborted() {
		if o := s.drainEarlierBatches(); o != done {
			return o
		}
		// A failed transaction can describe a statement without rows, but can prepare only an empty one.
		if st := s.client.LookUp(target[1:]); s.tx.Status() == txn.Aborted && st != nil && st.ReturnsNoRows() {
			s.backend.SendDescribe(s.preparer.parseOnce(m, "", st.Types))
			return s.forwarded('D', request{})
		}
	}
	st, serverName, o := s.resolve(m, target[1:])
	switch {
	case o != done:
		return o
	case serverName == "":
		return s.forward(m, request{})
	}
	s.backend.SendDescribe(serverName)
	return s.forwarded('D', request{Note: note{statement: st}})
}

func (s *forwarder) handleExecute(m *input.Message) outcome {
	portal, _, _ := wire.CutString(m.Body())
	st, found := s.client.Statements.Portal(portal), (*sqlscan.Result)(nil)
	if st != nil && st.Found != nil {
		found = s.client.Expand(st.Found)
		s.client.ExpectEnd(found) // the portal may have been bound in an earlier batch
	}
	if found == nil || !s.client.NeedsWatch(found) {
		s.count(found)
		return s.forward(m, request{})
	}
	if o := s.notifier.subscribeAhead(found); o != done {
		return o
	}
	if o := s.sendSignal(m, found); o != done {
		return o
	}
	s.count(found)
	s.forward(m, s.watched(s.client.WatchExecute(found, st.Text)))
	s.tx.SetHold(txn.HoldButSync)
	first := found.Statements[0]
	switch restore := s.client.RestoreSQL(first); {
	case first.Kind == sqlscan.Copy:
		s.tx.SetHold(txn.HoldAll)
	case len(restore) > 0:
		s.backend.Inline(restore, note{}, nil, func() {})
		s.drain()
	case s.client.MustCount(found, first) && !m.SyncFollows():
		counted := &pipeline.Hooks{Reply: func(_ byte, tag []byte) { s.client.Channels.Counted(string(tag[:max(0, len(tag)-1)])) }}
		s.backend.Inline(channels.CountSQL, note{}, counted, func() {})
		s.drain()
	}
	return done
}

func (s *forwarder) handleClose(m *input.Message) outcome {
	var hooks *pipeline.Hooks
	switch target, rest, ok := wire.CutString(m.Body()); {
	case !ok || len(rest) > 0 || len(target) == 0:
	case target[0] == 'P':
		hooks = pipeline.Undoing(s.client.Statements.SetPortal(target[1:], nil))
		s.client.Pins.MayRemove(pins.Cursor)
	case target[0] != 'S':
	case len(target) == 1:
		hooks = pipeline.Then(s.client.Statements.Unnamed.Drop)
		s.client.Statements.Unnamed.Decide(nil)
	case s.drainEarlierBatches() != done:
		return forReplies
	default:
		hooks = pipeline.Undoing(s.client.DropStatement(string(prepared.Cut(target[1:]))))
	}
	return s.forward(m, request{Hooks: hooks})
}
