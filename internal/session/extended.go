package session

import (
	"encoding/binary"
	"slices"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// maxUnnamedInFlight bounds the text of unnamed statements whose Parse has yet to be answered.
const maxUnnamedInFlight = 4 << 20

// forwardMalformed leaves the error to Postgres, unless the names are merely too long to see.
func (s *Session) forwardMalformed(m *message) verdict {
	if !m.whole() {
		return s.refuse(m, wire.Errorf("42622", "the name of a statement or portal is too long"))
	}
	return s.forward(m, expectation{})
}

func (s *Session) handleParse(m *message) verdict {
	name, rest, named := wire.CutString(m.body())
	text, types, terminated := wire.CutString(rest)
	if !terminated {
		text, types = rest, nil
	}
	if len(name) > 0 && terminated && m.whole() && s.deferParse(name, text, types) {
		return dropped
	}
	if !s.begin(m) {
		return later
	}
	if !named {
		return s.forwardMalformed(m)
	}
	if (!m.whole() || s.backend.unnamedBodies.Len() > maxUnnamedInFlight) && !s.drain() {
		return later
	}
	found := s.scan(text, m.whole() || terminated)
	if found.Effects.Has(sqlscan.SetsTempBuffers) && !s.avoidUsedTempBuffers(m) {
		return later
	}
	// The columns of EXECUTE are looked up when it is parsed.
	if len(found.Executes) > 0 && (!s.drainEarlierBatches() || !s.materializeFor(m, s.expand(found))) {
		return later
	}
	if len(name) > 0 {
		if m.whole() && !terminated {
			return s.forwardMalformed(m)
		}
		return s.parseNamed(m, statementName(name), text, types, found)
	}
	var st *statement
	switch {
	case !m.whole():
		st = s.residentStatement("", terminated)
	case !found.Plain():
		st = &statement{text: string(text), types: string(types), found: found.Clone()}
	}
	return s.parseUnnamed(m, st)
}

// residentStatement stands for a statement whose text is too long to keep, and which therefore cannot move.
func (s *Session) residentStatement(name string, terminated bool) *statement {
	st := &statement{name: name, resident: true}
	s.textEnded = terminated
	s.scanned = func() { st.found = s.review(s.scanner.End()).Clone() }
	return st
}

// parseUnnamed allocates nothing for a plain statement, for which st is nil.
func (s *Session) parseUnnamed(m *message, st *statement) verdict {
	e := expectation{unnamed: -1}
	if m.whole() {
		s.backend.unnamedBodies.Append(m.body())
		e.unnamed = len(m.body())
	}
	if st != nil {
		e.hooks = &hooks{reply: func(byte, []byte) { s.unnamed = st }}
	}
	s.forward(m, e)
	s.unnamedInBatch, s.unnamedOfBatch = true, st
	return forwarded
}

// unnamedAnswered keeps the text of the unnamed statement, once Postgres has accepted it.
func (s *Session) unnamedAnswered(e *expectation, accepted bool) {
	b := s.backend
	size := max(e.unnamed, 0)
	if accepted {
		s.forgetUnnamed()
		if cap(s.unnamedBody) > 4*size+1024 {
			s.unnamedBody = nil
		}
		s.unnamedBody = append(s.unnamedBody, b.unnamedBodies.Bytes()[:size]...)
		b.unnamedInStep = true
	}
	b.unnamedBodies.Discard(size)
}

func (s *Session) forgetUnnamed() {
	s.unnamed, s.unnamedBody, s.backend.unnamedInStep = nil, s.unnamedBody[:0], false
}

// restoreUnnamed is the step that makes the backend's unnamed statement the client's, or absent.
func (s *Session) restoreUnnamed(m *message) bool {
	b := s.backend
	if s.unnamedInBatch {
		return true
	}
	if !s.drainEarlierBatches() {
		return false
	}
	switch {
	case b.unnamedInStep:
	case len(s.unnamedBody) == 0:
		b.closeStatement("", nil)
	default:
		if s.unnamed != nil && s.unnamed.found != nil && !s.materializeFor(m, s.expand(s.unnamed.found)) {
			return false
		}
		b.send('P', string(s.unnamedBody))
		b.expect(m.helper('P', &hooks{reply: func(byte, []byte) { b.unnamedInStep = true }}))
	}
	return true
}

// resolve holds the steps after which the client's statement exists on the
// backend, under the name returned. A statement that is plain and unnamed, or unknown, is nil.
func (s *Session) resolve(m *message, name []byte) (st *statement, serverName string, outcome verdict, done bool) {
	if len(name) > 0 {
		st = s.statements[string(name[:min(len(name), maxName)])]
	} else if st = s.unnamedOfBatch; !s.unnamedInBatch {
		if !s.drainEarlierBatches() {
			return nil, "", later, false
		}
		st = s.unnamed
	}
	if st != nil && st.found != nil {
		if m.kind == 'B' {
			outcome, done = s.prepareFor(m, s.expand(st.found))
		} else {
			done = len(st.found.Executes) == 0 || s.drainEarlierBatches() && s.materializeFor(m, s.expand(st.found))
		}
		if !done {
			return nil, "", outcome, false
		}
	}
	switch {
	case len(name) == 0:
		if done = s.restoreUnnamed(m); done {
			s.unnamedInBatch, s.unnamedOfBatch = true, st
		}
	case st == nil:
		done = true
	default:
		if serverName, done = s.prepareOnBackend(m, st); s.refusal != nil {
			return nil, "", s.refuse(m, s.refusal), false
		}
	}
	return st, serverName, later, done
}

func (s *Session) handleBind(m *message) verdict {
	portal, rest, ok := wire.CutString(m.body())
	name, rest, alsoOK := wire.CutString(rest)
	if !ok || !alsoOK {
		return s.forwardMalformed(m)
	}
	st, serverName, outcome, done := s.resolve(m, name)
	if !done {
		return outcome
	}
	if st != nil && st.found != nil {
		if s.hidesChannels(st.found) && !st.resident && !st.fromSQL {
			serverName = s.parseWithChannels(m, st)
		}
		s.note(s.expand(st.found))
		s.noteBoundSettings(st.found, rest, m.whole())
	}
	if st != nil && st.resident && len(name) == 0 {
		st.bound = true
	}
	s.setPortal(portal, st)
	if serverName == "" {
		return s.forward(m, expectation{})
	}
	tail := s.backend.Out.Tail()
	*tail = binary.BigEndian.AppendUint32(append(*tail, 'B'), uint32(m.size-1-len(name)+len(serverName)))
	*tail = append(append(*tail, portal...), 0)
	*tail = append(append(*tail, serverName...), 0)
	*tail = append(*tail, rest...)
	return s.forwarded('B', expectation{renamed: st.name})
}

// setPortal remembers the portals whose Execute must be followed.
func (s *Session) setPortal(portal []byte, st *statement) {
	if st != nil && (st.found == nil || len(st.found.Statements)+len(st.found.Executes) == 0) {
		st = nil
	}
	portal = portal[:min(len(portal), maxName)]
	switch {
	case len(portal) == 0:
		s.unnamedPortal = st
	case st == nil:
		delete(s.portals, string(portal))
	case s.portals == nil:
		s.portals = map[string]*statement{string(portal): st}
	default:
		s.portals[string(portal)] = st
	}
}

// noteBoundSettings reads the names of settings from the parameters of a Bind.
func (s *Session) noteBoundSettings(found *sqlscan.Result, rest []byte, whole bool) {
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
	s.note(&bound)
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

func (s *Session) handleDescribe(m *message) verdict {
	target, rest, ok := wire.CutString(m.body())
	if !ok || len(rest) > 0 || len(target) == 0 || target[0] != 'S' {
		return s.forward(m, expectation{})
	}
	if s.stillFailed() {
		if !s.drainEarlierBatches() {
			return later
		}
		// A failed transaction can describe a statement without rows, but can prepare only an empty one.
		if st := s.statements[statementName(target[1:])]; s.status == failed && st != nil && st.described() && st.columns == "" {
			s.backend.send('D', "S", s.parseOnce(m, &statement{types: st.types}), end)
			return s.forwarded('D', expectation{})
		}
	}
	st, serverName, outcome, done := s.resolve(m, target[1:])
	switch {
	case !done:
		return outcome
	case serverName == "":
		return s.forward(m, expectation{})
	}
	s.backend.send('D', "S", serverName, end)
	return s.forwarded('D', expectation{renamed: st.name})
}

func (s *Session) handleExecute(m *message) verdict {
	st := s.unnamedPortal
	if portal, _, _ := wire.CutString(m.body()); len(portal) > 0 {
		st = s.portals[string(portal[:min(len(portal), maxName)])]
	}
	var found *sqlscan.Result
	if st != nil {
		found = s.expand(st.found)
		s.noteEnd(found) // the portal may have been bound in an earlier batch
	}
	if st == nil || !s.needsWatch(found) {
		s.Queries++
		return s.forward(m, expectation{})
	}
	if outcome, done := s.gate(m, found); !done {
		return outcome
	}
	s.Queries++
	s.forward(m, expectation{watch: &watch{found: found, text: st.text}})
	s.hold = holdButSync
	first := found.Statements[0]
	if first.Kind == sqlscan.Copy {
		s.hold = holdAll
	} else if restore := s.restoreSQL(first); len(restore) > 0 {
		s.runInline(m, restore, func() {})
	} else if s.mustCount(found, first) && !s.syncFollows {
		s.runInlineWith(m, countChannels, &hooks{reply: func(_ byte, tag []byte) { s.counted(tag) }}, func() {})
	}
	return forwarded
}

func (s *Session) handleClose(m *message) verdict {
	target, rest, ok := wire.CutString(m.body())
	switch {
	case !ok || len(rest) > 0 || len(target) == 0:
	case target[0] == 'P':
		if s.setPortal(target[1:], nil); s.pins&pinnedByCursor != 0 {
			s.effects |= sqlscan.Unpins
		}
	case target[0] != 'S':
	case len(target) == 1:
		s.forward(m, expectation{hooks: &hooks{reply: func(byte, []byte) { s.forgetUnnamed() }}})
		s.unnamedInBatch, s.unnamedOfBatch = true, nil
		return forwarded
	case !s.drainEarlierBatches():
		return later
	default:
		return s.forward(m, expectation{hooks: &hooks{undo: s.dropStatement(statementName(target[1:]))}})
	}
	return s.forward(m, expectation{})
}
