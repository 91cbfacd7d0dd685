package session

import (
	"bytes"
	"encoding/binary"
	"slices"
	"unicode/utf8"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// handleQuery deals with a simple query.
func (s *Session) handleQuery(m *message) verdict {
	text, rest, terminated := wire.CutString(m.body())
	if !terminated {
		text = rest
	}
	found := s.expand(s.scan(text, m.whole() || terminated))
	if !s.busy && terminated && len(rest) == 0 && m.whole() && s.answersItself(found, text) {
		return s.answerListen(m, found)
	}
	if !s.begin(m) {
		return later
	}
	// After an error in an open batch Postgres would skip the query, and send no ReadyForQuery.
	if (s.backend.inBatch || !m.whole()) && !s.drain() {
		return later
	}
	// Behind such a query Postgres 18 can report that it is idle with the transaction still open.
	s.backend.doubtful = s.backend.doubtful || s.executedInBatch
	if found.Plain() && m.whole() {
		return s.forwardQuery(m, nil)
	}
	if !m.whole() && s.feed != nil {
		found.Effects |= sqlscan.ListensOpaquely // the rest may, and then it is too late to load the channels
		found.Transparent = 0
	}
	if outcome, done := s.prepareFor(m, found); !done {
		return outcome
	}
	if outcome, done := s.gate(m, found); !done {
		return outcome
	}
	if !m.whole() {
		return s.streamQuery(m, terminated)
	}
	edits := append(s.followUpEdits(found), s.channelEdits(found)...)
	w := s.watchOf(found, text)
	s.note(found)
	if len(edits) == 0 || !terminated || len(rest) > 0 {
		return s.forwardQuery(m, w)
	}
	if w == nil {
		w = &watch{found: &sqlscan.Result{}}
	}
	s.backend.send('Q', s.applyEdits(text, edits, w), end)
	return s.queryForwarded(w)
}

// handleFunctionCall deals with the message that drivers use for large objects, and that can call anything.
func (s *Session) handleFunctionCall(m *message) verdict {
	const setConfig, firstAdvisoryLock, lastAdvisoryLock, firstUserOID = 2078, 2880, 2892, 16384
	if s.backend.inBatch && !s.drain() {
		return later
	}
	if len(m.body()) >= 4 {
		switch oid := binary.BigEndian.Uint32(m.body()); {
		case oid == setConfig || oid >= firstUserOID:
			s.note(&sqlscan.Result{Effects: sqlscan.SetsBuiltin | sqlscan.SetsUnknown | sqlscan.Pins})
		case oid >= firstAdvisoryLock && oid <= lastAdvisoryLock:
			s.note(&sqlscan.Result{Effects: sqlscan.Pins})
		}
	}
	return s.forward(m, expectation{})
}

func (s *Session) forwardQuery(m *message, w *watch) verdict {
	s.backend.Out.Append(m.frame)
	return s.queryForwarded(w)
}

func (s *Session) queryForwarded(w *watch) verdict {
	if w != nil {
		s.hold = holdAll
	}
	s.Queries++
	return s.forwarded('Q', expectation{watch: w})
}

// streamQuery forwards a query that is too long to hold. Nothing can be sent
// ahead of it any more, so channels that it turns out to name are read back.
func (s *Session) streamQuery(m *message, terminated bool) verdict {
	w := &watch{found: &sqlscan.Result{}}
	s.textEnded = terminated
	s.scanned = func() {
		found := s.expand(s.review(s.scanner.End()))
		s.note(found)
		w.found = found.Clone()
	}
	return s.forwardQuery(m, w)
}

// scan scans the SQL of a message, or its start. The result is valid until the next scan.
func (s *Session) scan(text []byte, complete bool) *sqlscan.Result {
	s.scanner.Reset(s.dialect, s.config.Pool.functions())
	s.scanner.Write(text)
	if !complete {
		return s.review(s.scanner.Found())
	}
	return s.review(s.scanner.End())
}

func (s *Session) scanPiece(data []byte) {
	if !s.textEnded {
		data, _, s.textEnded = bytes.Cut(data, []byte{0})
		s.scanner.Write(data)
	}
}

// review distrusts names that Postgres will convert or fold in ways that depend on encoding and locale.
func (s *Session) review(found *sqlscan.Result) *sqlscan.Result {
	for i := range found.Statements {
		statement := &found.Statements[i]
		if statement.Exact && !s.readsAsWritten([]byte(statement.Name)) {
			statement.Exact = false
		}
		switch statement.Kind {
		case sqlscan.Listen, sqlscan.Unlisten:
			if !statement.Exact {
				found.Effects |= sqlscan.ListensOpaquely
				found.Transparent = min(found.Transparent, statement.Index)
			}
		case sqlscan.Prepare, sqlscan.Deallocate:
			if !statement.Exact {
				found.Effects |= sqlscan.ReadsStatements | sqlscan.Pins
			}
		}
	}
	return found
}

func (s *Session) readsAsWritten(text []byte) bool {
	return isASCII(text) || s.dialect.Encoding == "UTF8" && s.serverEncoding == "UTF8" && utf8.Valid(text)
}

// prepareFor holds the steps that a backend needs before it can run what was found.
func (s *Session) prepareFor(m *message, found *sqlscan.Result) (outcome verdict, done bool) {
	effects := found.Effects
	if effects == 0 && !namesStatements(found) && !s.needsWatch(found) {
		return 0, true
	}
	if effects.Has(sqlscan.SetsTempBuffers) && !s.avoidUsedTempBuffers(m) {
		return later, false
	}
	if !s.drainEarlierBatches() || !s.materializeFor(m, found) || !s.guardSequences(m, effects) || !s.loadChannels(m, effects) {
		return later, false
	}
	if s.hidesChannels(found) && (found.HiddenCall || len(found.Calls) == 0 || !m.whole() && m.kind == 'Q') {
		return s.refuse(m, errHiddenChannels), false
	}
	return 0, true
}

// avoidUsedTempBuffers is the step that trades a backend on which temp_buffers can no longer be set for another.
func (s *Session) avoidUsedTempBuffers(m *message) bool {
	for s.backend.usedTemp && !s.busy && s.Pinned() == "" {
		s.release(Discard)
		if s.barrier = barrierDue; !s.begin(m) {
			return false
		}
	}
	return true
}

// expand includes the prepared statements that are executed.
func (s *Session) expand(found *sqlscan.Result) *sqlscan.Result {
	if len(found.Executes) == 0 {
		return found
	}
	return found.Expand(func(name string) *sqlscan.Result {
		if st := s.statements[name]; st != nil {
			return st.found
		}
		return nil
	})
}

// needsWatch reports whether the command tags of what was found must be followed.
func (s *Session) needsWatch(found *sqlscan.Result) bool {
	return slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		switch statement.Kind {
		case sqlscan.Commit, sqlscan.Rollback, sqlscan.PrepareTransaction, sqlscan.Savepoint, sqlscan.Release, sqlscan.RollbackTo:
			return len(s.actions) > 0 || endsLate(statement) || found.Effects.Has(sqlscan.ListensOpaquely)
		}
		return true
	})
}

func (s *Session) watchOf(found *sqlscan.Result, text []byte) *watch {
	if !s.needsWatch(found) {
		return nil
	}
	w := &watch{found: found.Clone()}
	if !s.opaque {
		w.transparent = found.Transparent
	}
	if has(found, sqlscan.Prepare) {
		w.text = string(text)
	}
	return w
}

func has(found *sqlscan.Result, kinds ...sqlscan.Kind) bool {
	return slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		return slices.Contains(kinds, statement.Kind)
	})
}
