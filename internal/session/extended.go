package session

import (
	"encoding/binary"
	"slices"

	"github.com/pgherald/pgherald/internal/session/channels"
	"github.com/pgherald/pgherald/internal/session/pins"
	"github.com/pgherald/pgherald/internal/session/pipeline"
	"github.com/pgherald/pgherald/internal/session/prepared"
	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// maxUnnamedInFlight bounds the text of unnamed statements whose Parse has yet to be answered.
const maxUnnamedInFlight = 4 << 20

// forwardMalformed leaves the error to Postgres, unless the names are merely too long to see.
func (s *Session) forwardMalformed(m *message) outcome {
	if !m.whole() {
		return s.fail(wire.Errorf("42622", "the name of a statement or portal is too long"))
	}
	if o := s.begin(m, nil); o != done {
		return o
	}
	return s.forward(m, request{})
}

func (s *Session) handleParse(m *message) outcome {
	name, rest, named := wire.CutString(m.body())
	text, types, terminated := wire.CutString(rest)
	if !terminated {
		text, types = rest, nil
	}
	if !named || len(name) > 0 && m.whole() && !terminated {
		return s.forwardMalformed(m)
	}
	found := s.scanner.scan(text, m.whole() || terminated)
	if len(name) > 0 && s.canDeferParse(m, name, text, types) {
		return s.deferParse(newStatement(name, text, types, found))
	}
	if o := s.begin(m, found); o != done {
		return o
	}
	if (!m.whole() || s.statements.Unnamed.InFlight() > maxUnnamedInFlight) && s.drain() != done {
		return forReplies
	}
	// The columns of EXECUTE are looked up when it is parsed.
	if o := s.materializeExecuted(m, found); o != done {
		return o
	}
	if len(name) > 0 {
		return s.parseNamed(m, newStatement(name, text, types, found))
	}
	if s.config.CacheUnnamed && found.Plain() && found.Notifies == 0 && m.whole() && terminated && s.bindCached(m, text, types) {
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

// residentStatement stands for a statement whose text is too long to keep, and which therefore cannot move.
func (s *Session) residentStatement(name string) *statement {
	st := &statement{Name: name, Origin: prepared.Resident}
	s.scanner.streamed = func(found *sqlscan.Result) { st.Found = found.Clone() }
	return st
}

// lookUp returns the client's statement, as the backend will have it once the earlier batches are
// answered. One that is plain and unnamed, or unknown, is nil.
func (s *Session) lookUp(name []byte) *statement {
	if len(name) > 0 {
		return s.statements.Get(string(prepared.Cut(name)))
	}
	st, decided := s.statements.Unnamed.OfBatch()
	if !decided {
		st, _ = s.statements.Unnamed.Accepted()
	}
	return st
}

// resolve holds the steps after which the client's statement exists on the backend,
// under the name returned. That is empty if it is the client's own.
func (s *Session) resolve(m *message, name []byte) (st *statement, serverName string, o outcome) {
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
		o = s.materializeExecuted(m, st.Found)
	}
	switch {
	case o != done:
	case len(name) == 0 && !decided:
		s.restoreUnnamed(m)
	case len(name) > 0 && st != nil:
		serverName, o = s.prepareOnBackend(m, st)
	}
	return st, serverName, o
}

// restoreUnnamed makes the backend's unnamed statement the client's, or absent.
func (s *Session) restoreUnnamed(m *message) {
	b, unnamed := s.backend, &s.statements.Unnamed
	st, body := unnamed.Accepted()
	switch unnamed.Decide(st); {
	case unnamed.OnBackend():
	case len(body) == 0:
		b.Close("", nil)
	default:
		b.Send('P', string(body))
		b.Expect(request{Kind: 'P', Hidden: true, Note: m.note(), Hooks: pipeline.Then(func() { unnamed.SetOnBackend(true) })})
	}
}

func (s *Session) handleBind(m *message) outcome {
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
			serverName = s.parseOnce(m, new(watch).edit([]byte(st.Text), s.channelEdits(st.Found), s.scanner.dialect), st.Types)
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

// forwardBind forwards a Bind with another statement's name.
func (s *Session) forwardBind(m *message, portal []byte, serverName string, rest []byte, r request) outcome {
	tail := s.backend.Out.Tail()
	size := 4 + len(portal) + 1 + len(serverName) + 1 + len(rest) + m.size - len(m.frame)
	*tail = binary.BigEndian.AppendUint32(append(*tail, 'B'), uint32(size))
	*tail = append(append(*tail, portal...), 0)
	*tail = append(append(*tail, serverName...), 0)
	*tail = append(*tail, rest...)
	return s.forwarded('B', r)
}

// expectBoundSettings reads the names of settings from the parameters of a Bind.
func (s *Session) expectBoundSettings(found *sqlscan.Result, rest []byte, whole bool) {
	if len(found.SettingParameters) == 0 {
		return
	}
	var bound sqlscan.Result
	values := boundValues(rest, slices.Max(found.SettingParameters))
	for _, number := range found.SettingParameters {
		if number <= len(values) {
			bound.AddSetting(string(values[number-1]))
		} else if !whole { // otherwise the Bind is malformed, and will fail
			bound.Effects |= sqlscan.SetsBuiltin | sqlscan.SetsUnknown
		}
	}
	s.expect(&bound)
}

// boundValues returns up to limit parameters, as far as they are within rest.
func boundValues(rest []byte, limit int) (values [][]byte) {
	if len(rest) < 2 {
		return nil
	}
	formats := 2 + 2*int(binary.BigEndian.Uint16(rest))
	if len(rest) < formats+2 {
		return nil
	}
	limit = min(limit, int(binary.BigEndian.Uint16(rest[formats:])))
	for rest = rest[formats+2:]; len(values) < limit && len(rest) >= 4; {
		size := max(0, int(int32(binary.BigEndian.Uint32(rest))))
		if rest = rest[4:]; size > len(rest) {
			break
		}
		values, rest = append(values, rest[:size]), rest[size:]
	}
	return values
}

func (s *Session) handleDescribe(m *message) outcome {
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
			s.backend.Send('D', "S", s.parseOnce(m, "", st.Types), end)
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

func (s *Session) handleExecute(m *message) outcome {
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
	if o := s.subscribeAhead(found); o != done {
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

func (s *Session) handleClose(m *message) outcome {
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
