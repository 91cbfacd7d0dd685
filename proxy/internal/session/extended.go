package session

import (
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// maxUnnamedInFlight bounds the text of unnamed statements whose Parse has yet to be answered.
const maxUnnamedInFlight = 4 << 20

// forwardMalformed leaves the error to Postgres, unless the names are merely too long to see.
func (s *forwarder) forwardMalformed(m *message) outcome {
	if !m.whole() {
		return s.fail(wire.Errorf("42622", "the name of a statement or portal is too long"))
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{})
}

func (s *forwarder) handleParse(m *message) outcome {
	name, rest, named := wire.CutString(m.body())
	text, types, terminated := wire.CutString(rest)
	if !terminated {
		text, types = rest, nil
	}
	if !named || len(name) > 0 && m.whole() && !terminated {
		return s.forwardMalformed(m)
	}
	found := s.scanner.scan(text, m.whole() || terminated)
	if len(name) > 0 && s.preparer.canDeferParse(m, name, text, types) {
		return s.preparer.deferParse(newStatement(name, text, types, found))
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	if (!m.whole() || s.statements.Unnamed.InFlight() > maxUnnamedInFlight) && s.drain() != done {
		return forReplies
	}
	// The columns of EXECUTE are looked up when it is parsed.
	if o := s.preparer.materializeExecuted(m, found); o != done {
		return o
	}
	if len(name) > 0 {
		return s.preparer.parseNamed(m, newStatement(name, text, types, found))
	}
	if s.config.CacheUnnamed && found.Plain() && found.Notifies == 0 && m.whole() && terminated && s.preparer.bindCached(m, text, types) {
		return done
	}
	var st *statement // nothing is allocated for a plain one
	body := m.body()
	if !m.whole() {
		st, body = s.residentStatement(""), nil
	} else if !found.Plain() || found.Notifies > 0 {
		st = newStatement(nil, text, types, found)
	}
	s.statements.Unnamed.Sent(st, body)
	return s.forward(m, request{Note: note{statement: st, unnamed: 1 + len(body)}})
}

// resolve holds the steps after which the client's statement exists on the backend,
// under the name returned. That is empty if it is the client's own.
func (s *forwarder) resolve(m *message, name []byte) (st *statement, serverName string, o outcome) {
	_, decided := s.statements.Unnamed.OfBatch()
	if len(name) == 0 && !decided {
		if o = s.drainEarlierBatches(); o != done {
			return nil, "", o
		}
	}
	switch st = s.lookUp(name); {
	case st == nil || st.Found == nil:
	case m.kind == 'B':
		o = s.prepareFor(m, s.expand(st.Found))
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

func (s *forwarder) handleBind(m *message) outcome {
	portal, rest, ok := wire.CutString(m.body())
	name, rest, alsoOK := wire.CutString(rest)
	if !ok || !alsoOK {
		return s.forwardMalformed(m)
	}
	var found *sqlscan.Result
	if st := s.lookUp(name); st != nil {
		found = st.Found
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	st, serverName, o := s.resolve(m, name)
	if o != done {
		return o
	}
	var followed *statement // by Execute
	if st != nil && st.Found != nil {
		if s.hidesChannels(st.Found) && st.Origin == prepared.Parsed {
			var edits rewrite.Edits
			s.editChannels(&edits, st.Found)
			serverName = s.preparer.parseOnce(m, edits.Apply([]byte(st.Text), s.scanner.dialect.Encoding), st.Types)
		}
		s.expect(s.expand(st.Found))
		if len(portal) > 0 && has(st.Found, sqlscan.Lock, sqlscan.Unlock, sqlscan.UnlockAll, sqlscan.SetConfig) {
			s.expect(st.Found.Unwatched()) // FETCH can run a named portal
		}
		s.expectBoundSettings(st.Found, rest, m.whole())
		if len(st.Found.Statements)+len(st.Found.Executes)+st.Found.Notifies > 0 {
			followed = st
		}
	}
	if st != nil && st.Origin == prepared.Resident && len(name) == 0 {
		st.Origin = prepared.Spent
	}
	r := request{Hooks: pipeline.Undoing(s.statements.SetPortal(portal, followed))}
	if serverName == "" {
		return s.forward(m, r)
	}
	r.Note.statement = st
	return s.forwardBind(m, portal, serverName, rest, r)
}

func (s *forwarder) handleDescribe(m *message) outcome {
	target, rest, ok := wire.CutString(m.body())
	if !ok || len(rest) > 0 || len(target) == 0 || target[0] != 'S' {
		return s.forward(m, request{})
	}
	if s.stillFailed() {
		if o := s.drainEarlierBatches(); o != done {
			return o
		}
		// A failed transaction can describe a statement without rows, but can prepare only an empty one.
		if st := s.lookUp(target[1:]); s.tx.status == txFailed && st != nil && st.ReturnsNoRows() {
			s.backend.Send('D', "S", s.preparer.parseOnce(m, "", st.Types), end)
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
	s.backend.Send('D', "S", serverName, end)
	return s.forwarded('D', request{Note: note{statement: st}})
}

func (s *forwarder) handleExecute(m *message) outcome {
	portal, _, _ := wire.CutString(m.body())
	st, found := s.statements.Portal(portal), (*sqlscan.Result)(nil)
	if st != nil && st.Found != nil {
		found = s.expand(st.Found)
		s.expectEnd(found) // the portal may have been bound in an earlier batch
	}
	if found == nil || !s.needsWatch(found) {
		s.count(found)
		return s.forward(m, request{})
	}
	if o := s.notifier.subscribeAhead(found); o != done {
		return o
	}
	s.count(found)
	s.forward(m, request{Note: note{watch: &watch{found: found, text: st.Text}}})
	s.in.hold = holdButSync
	first := found.Statements[0]
	switch restore := s.restoreSQL(first); {
	case first.Kind == sqlscan.Copy:
		s.in.hold = holdAll
	case len(restore) > 0:
		s.backend.Inline(restore, note{}, nil, func() {})
		s.drain()
	case s.mustCount(found, first) && !m.syncFollows():
		counted := &pipeline.Hooks{Reply: func(_ byte, tag []byte) { s.channels.Counted(string(tag[:max(0, len(tag)-1)])) }}
		s.backend.Inline(channels.CountSQL, note{}, counted, func() {})
		s.drain()
	}
	return done
}

func (s *forwarder) handleClose(m *message) outcome {
	var hooks *pipeline.Hooks
	switch target, rest, ok := wire.CutString(m.body()); {
	case !ok || len(rest) > 0 || len(target) == 0:
	case target[0] == 'P':
		hooks = pipeline.Undoing(s.statements.SetPortal(target[1:], nil))
		s.pins.MayRemove(pins.Cursor)
	case target[0] != 'S':
	case len(target) == 1:
		hooks = pipeline.Then(s.statements.Unnamed.Drop)
		s.statements.Unnamed.Decide(nil)
	case s.drainEarlierBatches() != done:
		return forReplies
	default:
		hooks = pipeline.Undoing(s.dropStatement(string(prepared.Cut(target[1:]))))
	}
	return s.forward(m, request{Hooks: hooks})
}
