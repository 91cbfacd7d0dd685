package client

import (
	"bytes"
	"regexp"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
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
	blind     bool
	// atHand is the result for the message at hand, until that is gone or would be read otherwise.
	atHand *sqlscan.Result
}

func (s *scanner) scan(text []byte, complete bool) *sqlscan.Result {
	s.sql.Reset(s.dialect, s.view.Functions)
	s.sql.Write(text)
	s.textEnded = complete
	if !complete {
		return s.review(s.sql.Found())
	}
	return s.review(s.sql.End())
}

func (s *scanner) stream(data []byte, last bool) {
	if s.streamed == nil {
		return
	}
	if !s.textEnded {
		data, _, s.textEnded = bytes.Cut(data, []byte{0})
		s.sql.Write(data)
	}
	if last {
		s.streamed(s.review(s.sql.End()))
		s.streamed = nil
	}
}

// review distrusts names that Postgres will convert or fold in ways that depend on encoding and locale.
func (s *scanner) review(found *sqlscan.Result) *sqlscan.Result {
	if s.blind {
		return &sqlscan.Result{Count: 1}
	}
	for i := range found.Statements {
		statement := &found.Statements[i]
		statement.Exact = statement.Exact && s.encodings.Same(statement.Name)
		if statement.Exact {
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

// preparedText matches PREPARE up to the statement that it prepares.
var preparedText = regexp.MustCompile(`(?is)^.*?\bas\b`)

// rescan finds what a statement may do, without ending the life of the last result.
func (s *scanner) rescan(st *Statement) {
	if st == nil || st.Origin >= prepared.Resident {
		return
	}
	own := scanner{dialect: s.dialect, encodings: s.encodings, view: s.view, blind: s.blind}
	found := own.scan([]byte(st.Text), true)
	if st.Origin == prepared.SQL {
		found.Statements = nil // its PREPARE has run
		if start := preparedText.FindStringIndex(st.Text); start != nil && strings.Contains(pgtext.Fold(st.Text), "pg_backend_pid") {
			found = found.Clone()
			if query := own.scan([]byte(st.Text[start[1]:]), true); query.Has(sqlscan.ProcessID) {
				found.Statements = query.Statements
			}
		}
	}
	st.Found = kept(found)
}

// WorthKeeping reports whether a result has something to remember.
func WorthKeeping(found *sqlscan.Result) bool {
	return !found.Plain() || found.Notifies > 0 || found.Configures > 0
}

// kept returns a copy of a result that is worth keeping, and otherwise nil.
func kept(found *sqlscan.Result) *sqlscan.Result {
	if !WorthKeeping(found) {
		return nil
	}
	return found.Clone()
}

// FollowCatalog makes the scanner, and what is known of the client's statements, agree with the latest view.
func (c *Client) FollowCatalog() {
	old := c.scanner.view
	c.scanner.view, c.scanner.blind = c.config.Catalog.Peek(), c.config.Blind
	if c.scanner.blind {
		c.scanner.view = &harmless
	}
	if old == nil || old.Edition == c.scanner.view.Edition {
		return
	}
	c.scanner.atHand = nil
	c.scanner.rescan(c.Statements.Unnamed.Inspect())
	for _, name := range c.Statements.Names() {
		c.scanner.rescan(c.Statements.Get(name))
	}
}

// Expand includes the prepared statements that are executed.
func (c *Client) Expand(found *sqlscan.Result) *sqlscan.Result {
	if found == nil || len(found.Executes) == 0 {
		return found
	}
	return found.Expand(func(name string) *sqlscan.Result {
		if st := c.Statements.Get(name); st != nil {
			return st.Found
		}
		return nil
	})
}

// harmless is the view of a blind client, which is the one that permits most.
var harmless = catalog.View{State: catalog.Complete, Edition: 1}

// Catalog returns the view by which its statements are scanned.
func (c *Client) Catalog() *catalog.View { return c.scanner.view }

// Scan scans the SQL of the message at hand, or its start. A message that has waited is not scanned again.
func (c *Client) Scan(text []byte, complete bool) *sqlscan.Result {
	if c.scanner.atHand == nil {
		c.scanner.atHand = c.scanner.scan(text, complete)
	}
	return c.scanner.atHand
}

// NextMessage says that another message is at hand.
func (c *Client) NextMessage() { c.scanner.atHand = nil }

// ScanRest scans more of a message that is too long to hold.
func (c *Client) ScanRest(data []byte, last bool) { c.scanner.stream(data, last) }

// Encodings returns the server's and its own.
func (c *Client) Encodings() channels.Encodings { return c.scanner.encodings }

// Told follows a ParameterStatus that it is sent.
func (c *Client) Told(name, value string) {
	s := &c.scanner
	s.atHand = nil
	switch name {
	case "standard_conforming_strings":
		s.dialect.BackslashQuotes = value == "off"
	case "client_encoding":
		s.dialect.Encoding, s.encodings.Client = value, value
	case "server_encoding":
		s.encodings.Server = value
	}
	s.dialect.Converted = s.encodings.Client != s.encodings.Server
}
