package session

import (
	"bytes"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// scanner reads a client's SQL as its backend will.
type scanner struct {
	sql       sqlscan.Scanner
	dialect   sqlscan.Dialect
	encodings channels.Encodings
	// view is that of the catalog by which the client's statements were scanned.
	view *catalog.View
	// streamed takes the result for a message that is too long to hold, before its last bytes are forwarded.
	streamed  func(*sqlscan.Result)
	textEnded bool // that message's SQL has been seen to its end
}

// scan scans the SQL of a message, or its start. The result is valid until the next scan.
func (c *scanner) scan(text []byte, complete bool) *sqlscan.Result {
	c.sql.Reset(c.dialect, c.view.Functions)
	c.sql.Write(text)
	if c.textEnded = complete; !complete {
		return c.review(c.sql.Found())
	}
	return c.review(c.sql.End())
}

// stream scans more of a message that is too long to hold.
func (c *scanner) stream(data []byte, last bool) {
	if c.streamed == nil {
		return
	}
	if !c.textEnded {
		data, _, c.textEnded = bytes.Cut(data, []byte{0})
		c.sql.Write(data)
	}
	if last {
		c.streamed(c.review(c.sql.End()))
		c.streamed = nil
	}
}

// review distrusts names that Postgres will convert or fold in ways that depend on encoding and locale.
func (c *scanner) review(found *sqlscan.Result) *sqlscan.Result {
	for i := range found.Statements {
		statement := &found.Statements[i]
		if statement.Exact = statement.Exact && c.encodings.Same(statement.Name); statement.Exact {
			continue
		}
		switch statement.Kind {
		case sqlscan.Listen, sqlscan.Unlisten:
			found.Effects |= sqlscan.ListensOpaquely
			found.Transparent = min(found.Transparent, statement.Index)
		case sqlscan.Prepare, sqlscan.Deallocate:
			found.Effects |= sqlscan.ReadsStatements | sqlscan.Pins
		case sqlscan.Set, sqlscan.SetDefault, sqlscan.SetConfig:
			if !statement.Local {
				found.Effects |= sqlscan.SetsBuiltin | sqlscan.SetsUnknown
			}
		}
	}
	return found
}

// rescan finds what a statement may do, without ending the life of the last result.
func (c *scanner) rescan(st *statement) {
	if st == nil || st.Origin >= prepared.Resident {
		return
	}
	own := scanner{dialect: c.dialect, encodings: c.encodings, view: c.view}
	found := own.scan([]byte(st.Text), true)
	if st.Origin == prepared.SQL {
		found.Statements = nil // its PREPARE has run
	}
	st.Found = kept(found)
}

// kept returns a copy of a result that has something to remember, and otherwise nil.
func kept(found *sqlscan.Result) *sqlscan.Result {
	if found.Plain() && found.Notifies == 0 {
		return nil
	}
	return found.Clone()
}

// followCatalog makes the scanner, and what is known of the client's statements, agree with the latest view.
func (s *ledger) followCatalog() {
	old := s.scanner.view
	if s.scanner.view = s.config.Catalog.Peek(); old == nil || old.Edition == s.scanner.view.Edition {
		return
	}
	s.scanner.rescan(s.statements.Unnamed.Inspect())
	for _, name := range s.statements.Names() {
		s.scanner.rescan(s.statements.Get(name))
	}
}

// expand includes the prepared statements that are executed.
func (s *ledger) expand(found *sqlscan.Result) *sqlscan.Result {
	if found == nil || len(found.Executes) == 0 {
		return found
	}
	return found.Expand(func(name string) *sqlscan.Result {
		if st := s.statements.Get(name); st != nil {
			return st.Found
		}
		return nil
	})
}

func has(found *sqlscan.Result, kinds ...sqlscan.Kind) bool {
	return slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		return slices.Contains(kinds, statement.Kind)
	})
}
