package session

import (
	"cmp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// preparer has the steps that make the client's prepared statements exist on its backend.
type preparer struct {
	*relay
	// uncached is set once the message at hand has failed as a cached statement.
	uncached bool
}

// errResultChanged is the error of Postgres, down to the routine, by which JDBC knows to prepare again.
var errResultChanged = &pgconn.PgError{Code: "0A000", Message: "cached plan must not change result type", Routine: "RevalidateCachedQuery"}

// hasLiterals reports whether the dialect may matter to a statement.
func hasLiterals(st *client.Statement) bool {
	return !pgtext.IsASCII(st.Text) || strings.Contains(st.Text, "'")
}

// parseNamed always reaches Postgres, even if the backend has the same text
// cached: errors, locks and the result's columns are those of this moment.
func (s *preparer) parseNamed(m *input.Message, st *client.Statement) outcome {
	b := s.backend
	if o := s.drainEarlierBatches(); o != done {
		return o
	}
	if s.client.Statements.Get(st.Name) != nil || s.client.Pins.HasStatement(st.Name) {
		s.occupyName(m, st.Name) // so that Postgres raises the error
		return s.forward(m, request{})
	}
	if err := s.client.Statements.Admit(1, len(st.Text)); err != nil {
		return s.fail(err)
	}
	s.tx.MayChangeStatements()
	if !m.Whole() {
		st = s.client.ResidentStatement(st.Name)
		s.client.Statements.Put(st.Name, st)
		b.Cache.SetNamed(st.Name, st)
		return s.forward(m, request{Hooks: pipeline.Undoing(func() { s.client.DropStatement(st.Name) })})
	}
	if !s.tx.Executed() && hasLiterals(st) {
		st.Dialect = s.client.Dialect()
	}
	given := client.ParseKey(s.client.Settings.Current(), st.Text, st.Types)
	st.Parsing = b.newStatement(s.config.StatementCache)
	b.Send('P', st.Parsing, end, st.Text, end, st.Types) // even if the types are malformed
	s.forwarded('P', request{Hooks: pipeline.Undoing(s.client.Statements.Put(st.Name, st))})
	s.describe(m, st, s.client.Dialect(), func() { s.config.Pool.Parsed.Put(given, struct{}{}) })
	return done
}

// describe learns the shape of what was just parsed as st.Parsing, and caches it under that shape.
func (s *preparer) describe(m *input.Message, st *client.Statement, dialect prepared.Dialect, described func()) {
	b, serverName, types, epoch := s.backend, st.Parsing, "", uint64(0)
	if s.tx.Executed() && s.tx.Effects().Has(sqlscan.SetsDialect) && hasLiterals(st) {
		epoch = b.leases // it may have been read in another dialect, and then must serve no other client
	}
	b.Describe(serverName, noteFor(m), &pipeline.Hooks{
		Undo: func() {
			st.Parsing = ""
			b.Cache.Abandon(serverName)
		},
		Reply: func(kind byte, body []byte) {
			if kind == 't' {
				types = string(body)
				return
			}
			shape, same := st.Described(types, body)
			b.Cache.Store(shape, dialect, epoch, serverName)
			st.Parsing = ""
			if !same {
				s.in.Refuse(errResultChanged)
			}
			described()
		},
	})
}

// prepareOnBackend is the step that makes st usable. The name is empty if it is the client's own.
func (s *preparer) prepareOnBackend(m *input.Message, st *client.Statement) (serverName string, o outcome) {
	b := s.backend
	if st.Parsing != "" || b.Cache.Named(st.Name) == st {
		return st.Parsing, done
	}
	if st.Origin != prepared.Parsed {
		return "", s.materialize(m, st, false)
	}
	current := s.client.Dialect()
	dialect := cmp.Or(st.Dialect, current)
	if dialect == current || b.Cache.IsAsRead(st.Shape(), dialect) {
		serverName = b.Cache.LookUp(st.Shape(), dialect, 0)
		if serverName == "" {
			serverName = b.Cache.LookUp(st.Shape(), dialect, b.leases)
		}
		if serverName != "" {
			return serverName, done
		}
	}
	// The client decodes rows by the description that it once got, so the Bind waits until the new one is known to match.
	if o := s.drainEarlierBatches(); o != done {
		return "", o
	}
	if s.tx.Executed() && dialect != current {
		st.Dialect = prepared.Dialect{} // there would be no way back from it
		return s.prepareOnBackend(m, st)
	}
	s.switchDialect(m, current, dialect)
	s.tx.Begin()
	st.Parsing = b.newStatement(s.config.StatementCache)
	b.Parse(st.Parsing, st.Text, st.Types, noteFor(m), nil)
	s.describe(m, st, dialect, func() {})
	s.switchDialect(m, dialect, current)
	return "", s.drain()
}

func (s *preparer) switchDialect(m *input.Message, from, to prepared.Dialect) {
	if statements := settings.Switch(settings.Set(from), settings.Set(to)); len(statements) > 0 {
		s.backend.Inline(statements, noteFor(m), nil, func() {})
	}
}

// parseOnce prepares a statement for m alone, and returns its name.
func (s *preparer) parseOnce(m *input.Message, text, types string) string {
	b := s.backend
	name := b.newStatement(s.config.StatementCache)
	b.Parse(name, text, types, noteFor(m), nil)
	b.Cache.Abandon(name)
	return name
}

// canDeferParse reports whether a Parse may be answered without a backend: none is free, and the pool
// has seen Postgres accept the same one. Programs such as pgbench prepare synchronously on the
// thread that also serves the clients who hold the backends, and would wait for themselves.
func (s *preparer) canDeferParse(m *input.Message, name, text, types []byte) bool {
	if s.backend != nil || s.tx.InBatch() || !m.SyncFollows() || s.client.LookUp(name) != nil || s.client.Statements.Admit(1, len(text)) != nil || !s.host.Exhausted() {
		return false
	}
	_, accepted := s.config.Pool.Parsed.Get(client.ParseKey(s.client.Settings.Current(), string(text), string(types)))
	return accepted
}

func (s *preparer) deferParse(st *client.Statement) outcome {
	s.client.Statements.Put(st.Name, st)
	s.send('1')
	s.tx.Answered()
	return done
}

// restoreUnnamed makes the backend's unnamed statement the client's, or absent.
func (s *preparer) restoreUnnamed(m *input.Message) {
	b, unnamed := s.backend, &s.client.Statements.Unnamed
	st, body := unnamed.Accepted()
	unnamed.Decide(st)
	switch {
	case unnamed.OnBackend():
	case len(body) == 0:
		b.Close("", nil)
	default:
		b.Send('P', string(body))
		b.Expect(request{Kind: 'P', Hidden: true, Note: noteFor(m), Hooks: pipeline.Then(func() { unnamed.SetOnBackend(true) })})
	}
}
