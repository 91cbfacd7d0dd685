package client

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Dialect returns that in which its next text is read.
func (c *Client) Dialect() prepared.Dialect { return prepared.Dialect(c.Settings.Dialect()) }

// NewStatement returns the statement that a Parse makes.
func NewStatement(name, text, types []byte, found *sqlscan.Result) *Statement {
	return &Statement{Name: string(prepared.Cut(name)), Text: string(text), Types: string(types), Found: kept(found)}
}

// ResidentStatement stands for a statement whose text is too long to keep, and which therefore cannot move.
func (c *Client) ResidentStatement(name string) *Statement {
	st := &Statement{Name: name, Origin: prepared.Resident}
	c.scanner.streamed = func(found *sqlscan.Result) { st.Found = found.Clone() }
	return st
}

// LookUp returns the client's statement, as the backend will have it once the earlier batches are
// answered. One that is plain and unnamed, or unknown, is nil.
func (c *Client) LookUp(name []byte) *Statement {
	if len(name) > 0 {
		return c.Statements.Get(string(prepared.Cut(name)))
	}
	st, decided := c.Statements.Unnamed.OfBatch()
	if !decided {
		st, _ = c.Statements.Unnamed.Accepted()
	}
	return st
}

// DropStatement records that name is gone from the client and the backend.
func (c *Client) DropStatement(name string) (undo func()) {
	undoClient, undoBackend := c.Statements.Put(name, nil), c.backend.Cache.SetNamed(name, nil)
	c.tx.MayChangeStatements()
	return func() {
		undoClient()
		undoBackend()
	}
}

// preparedBySQL records a PREPARE that has succeeded.
func (c *Client) preparedBySQL(prepare sqlscan.Statement, w *Watch) {
	query := w.text
	if holder := c.Statements.Get(prepare.Via); holder != nil {
		query = holder.Text
	}
	if !prepare.Exact || prepare.End > len(query) {
		c.Pins.MayCreate(pins.Statement) // the read-back will find a statement that cannot move
		return
	}
	// Postgres keeps the whole query as the statement's text, but only one without other statements can run again.
	if w.found.Count > 1 {
		query = strings.Clone(query[prepare.Start:prepare.End])
	}
	st := &Statement{Name: prepare.Name, Text: query, Origin: prepared.SQL}
	c.scanner.rescan(st)
	c.Statements.Put(st.Name, st)
	c.backend.Cache.SetNamed(st.Name, st)
}
