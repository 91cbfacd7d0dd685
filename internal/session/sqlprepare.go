package session

import (
	"maps"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// SQL refers to prepared statements by the client's names, in text that is not
// rewritten. So ahead of such SQL the statements are created under those names,
// and they are closed again when the backend changes hands.

func namesStatements(found *sqlscan.Result) bool {
	return len(found.Executes) > 0 || has(found, sqlscan.Prepare, sqlscan.Deallocate)
}

// materializeFor is the step after which each name in found means on the backend what it means to the client.
func (s *Session) materializeFor(m *message, found *sqlscan.Result) bool {
	b := s.backend
	if found.Effects.Has(sqlscan.ReadsStatements) && !s.stillFailed() {
		if len(b.cache)+len(b.garbage) > 0 || b.owesDescription() {
			if s.drain() {
				inBatch := b.inBatch
				b.trim(0)
				b.inBatch = inBatch
				s.drain()
			}
			return false
		}
		for _, name := range slices.Sorted(maps.Keys(s.statements)) {
			if b.named[name] == nil && !s.materialize(m, s.statements[name], true) {
				return false
			}
		}
	}
	for _, name := range found.Executes {
		// In a failed transaction nothing can be prepared, and EXECUTE fails for that reason anyway.
		if st := s.statements[name]; st != nil && b.named[name] != st && !s.stillFailed() && !s.materialize(m, st, false) {
			return false
		}
	}
	more, size := 0, 0
	for _, statement := range found.Statements {
		if s.statements[statement.Name] == nil {
			if statement.Kind == sqlscan.Prepare && s.refusal == nil {
				more, size = more+1, size+statement.End-statement.Start
				s.refusal = s.statementLimit(more, size)
			}
		} else if statement.Kind == sqlscan.Prepare || statement.Kind == sqlscan.Deallocate {
			s.occupyName(m, statement.Name)
		}
	}
	return s.refusal == nil && (!m.isQuery() || !b.inBatch || s.drain())
}

func (b *Backend) owesDescription() bool {
	return slices.ContainsFunc(b.pending(), func(e expectation) bool { return e.hidden && e.kind == 'D' })
}

// materialize is the step that creates st under its own name. If it is only to
// be listed, a statement that has become invalid is no reason for m to fail.
func (s *Session) materialize(m *message, st *statement, onlyListed bool) bool {
	b := s.backend
	if !s.drain() {
		return false
	}
	outside, created := s.outsideTransaction(), func() { b.setNamed(st.name, st) }
	if b.named[st.name] != nil {
		b.closeStatement(st.name, &hooks{reply: func(byte, []byte) { b.setNamed(st.name, nil) }})
	}
	settled := func(err error) {
		switch {
		case err == nil:
			created()
		case onlyListed:
			b.send('P', st.name, end, end, noParameters)
			b.expect(expectation{kind: 'P', hidden: true, hooks: &hooks{failure: func(error) { b.doubtful = true }}})
			b.sync()
			b.setNamed(st.name, placeholder)
		default:
			s.refusal = err
		}
	}
	switch {
	case st.fromSQL && outside:
		s.ask([]string{st.text}, func(_ [][]string, err error) { settled(err) })
	case st.fromSQL:
		s.runInline(m, []string{st.text}, created)
	default:
		h := &hooks{reply: func(byte, []byte) { created() }}
		b.send('P', st.name, end, st.text, end, st.types)
		b.expect(m.helper('P', h))
		if outside {
			h.failure = settled
			b.sync()
		}
	}
	return s.drain()
}

// sync ends a transaction that only hidden messages were part of.
func (b *Backend) sync() {
	b.send('S')
	b.expect(expectation{kind: 'S', hidden: true})
}

// occupyName makes sure that some statement has this name. An empty one can be prepared even in a failed transaction.
func (s *Session) occupyName(m *message, name string) {
	b := s.backend
	if b.named[name] != nil || s.statements[name] == nil {
		return
	}
	b.send('P', name, end, end, noParameters)
	b.expect(m.helper('P', &hooks{undo: func() { b.setNamed(name, nil) }}))
	b.setNamed(name, placeholder)
	s.busy = true
}

// preparedBySQL records a PREPARE that has succeeded.
func (s *Session) preparedBySQL(prepare sqlscan.Statement, query string) {
	if holder := s.statements[prepare.Via]; holder != nil {
		query = holder.text
	}
	if !prepare.Exact || prepare.End > len(query) {
		s.effects |= sqlscan.Pins // the probe will find a statement that we cannot move
		return
	}
	st := &statement{name: prepare.Name, text: strings.Clone(query[prepare.Start:prepare.End]), fromSQL: true}
	s.scanStatement(st)
	s.setStatement(st.name, st)
	s.backend.setNamed(st.name, st)
}
