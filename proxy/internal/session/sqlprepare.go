package session

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// SQL refers to prepared statements by the client's names, in text that is not
// rewritten. So ahead of such SQL the statements are created under those names,
// and they are closed again when the backend changes hands.

// placeholder stands for an empty statement that only occupies its name on a backend.
var placeholder = &client.Statement{}

// materializeExecuted is materializeFor for a message that only looks at the columns of an EXECUTE.
func (s *preparer) materializeExecuted(m *input.Message, found *sqlscan.Result) outcome {
	if len(found.Executes) == 0 {
		return done
	}
	if o := s.drainEarlierBatches(); o != done {
		return o
	}
	return s.materializeFor(m, s.client.Expand(found))
}

// materializeFor is the step after which each name in found means on the backend what it means to the client.
func (s *preparer) materializeFor(m *input.Message, found *sqlscan.Result) outcome {
	b := s.backend
	// In a failed transaction nothing can be prepared, and EXECUTE fails for that reason anyway.
	if found.Effects.Has(sqlscan.ReadsStatements) && !s.tx.StillAborted() {
		if o := s.materializeAll(m); o != done {
			return o
		}
	}
	for _, name := range found.Executes {
		if st := s.client.Statements.Get(name); st != nil && b.Cache.Named(name) != st && !s.tx.StillAborted() {
			return s.materialize(m, st, false)
		}
		if b.Cache.Named(name) == placeholder { // which must not run in its stead, if the query first ends the failed transaction
			b.Close(name, pipeline.Undoing(b.Cache.SetNamed(name, nil)))
		}
	}
	more, size := 0, 0
	for _, statement := range found.Statements {
		switch exists := s.client.Statements.Get(statement.Name) != nil; {
		case !exists && statement.Kind == sqlscan.Prepare:
			more, size = more+1, size+statement.End-statement.Start
			if err := s.client.Statements.Admit(more, size); err != nil {
				return s.fail(err)
			}
		case exists && (statement.Kind == sqlscan.Prepare || statement.Kind == sqlscan.Deallocate):
			s.occupyName(m, statement.Name)
		}
	}
	if m.IsQuery() && b.InBatch() {
		return s.drain()
	}
	return done
}

// materializeAll is the step after which the backend has the client's statements and no others.
func (s *preparer) materializeAll(m *input.Message) outcome {
	b := s.backend
	if b.HasHiddenStatements() || slices.ContainsFunc(b.Pending(), func(r request) bool { return r.Hidden && r.Kind == 'D' }) {
		if s.drain() == done {
			b.trim(0)
			for _, name := range b.DropGuardStatements() {
				b.Close(name, pipeline.Undoing(b.Spoil))
			}
		}
		return s.drain()
	}
	for _, name := range s.client.Statements.Names() {
		if b.Cache.Named(name) == nil {
			return s.materialize(m, s.client.Statements.Get(name), true)
		}
	}
	return done
}

// materialize is the step that starts to create st under its own name. If it is only
// to be listed, a statement that has become invalid is no reason for m to fail.
func (s *preparer) materialize(m *input.Message, st *client.Statement, onlyListed bool) outcome {
	b := s.backend
	if o := s.drain(); o != done {
		return o
	}
	created := func() { b.Cache.SetNamed(st.Name, st) }
	settled := func(err error) {
		switch {
		case err == nil:
			created()
		case onlyListed:
			b.Parse(st.Name, "", "", note{}, &pipeline.Hooks{Failure: func(error) { b.Spoil() }})
			b.Sync()
			b.Cache.SetNamed(st.Name, placeholder)
		default:
			s.in.Refuse(err)
		}
	}
	if b.Cache.Named(st.Name) != nil {
		b.Close(st.Name, pipeline.Then(func() { b.Cache.SetNamed(st.Name, nil) }))
	}
	switch hooks, outside := pipeline.Then(created), s.outsideTransaction(); {
	case st.Origin == prepared.SQL && outside:
		return s.ask([]string{st.Text}, func(_ [][]string, err error) { settled(err) })
	case st.Origin == prepared.SQL:
		return s.runFor(m, []string{st.Text}, func([][]string) { created() })
	case outside:
		hooks.Failure = settled
		b.Parse(st.Name, st.Text, st.Types, noteFor(m), hooks)
		b.Sync()
	default:
		b.Parse(st.Name, st.Text, st.Types, noteFor(m), hooks)
	}
	return s.drain()
}

// occupyName makes sure that some statement has this name. An empty one can be prepared even in a failed transaction.
func (s *preparer) occupyName(m *input.Message, name string) {
	if b := s.backend; b.Cache.Named(name) == nil && s.client.Statements.Get(name) != nil {
		b.Parse(name, "", "", noteFor(m), pipeline.Undoing(b.Cache.SetNamed(name, placeholder)))
		s.tx.Begin()
	}
}
