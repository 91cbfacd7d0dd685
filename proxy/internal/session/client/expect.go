package client

import (
	"encoding/binary"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/procid"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Expect tells the parts what a statement that is about to run may do out of sight of its command tags.
func (c *Client) Expect(found *sqlscan.Result) {
	effects := found.Effects
	for _, name := range found.Settings {
		if !c.scanner.encodings.Same(name) || !c.Settings.MayChange(name) {
			effects |= sqlscan.SetsUnknown
		}
	}
	c.tx.MayHave(effects & (sqlscan.SetsUnknown | sqlscan.DefinesFunctions | sqlscan.Alters | sqlscan.Creates | sqlscan.SetsDialect))
	c.ExpectEnd(found)
	c.backend.Ran(found)
	c.ranUnread = c.ranUnread || effects.Has(sqlscan.ComputesSQL|sqlscan.RunsUnread)
	if effects.Has(sqlscan.ComputesSQL) {
		c.Settings.MayChangeKnown(c.backend.Login().SearchPath, c.scanner.view.SettingNames)
		c.Channels.MayListenUnseen()
		effects |= sqlscan.Pins | sqlscan.Locks
	}
	if effects.Has(sqlscan.SetsBuiltin) {
		c.Settings.MayChangeAny()
	}
	if effects.Has(sqlscan.Pins) {
		c.Pins.MayCreate(pins.Objects)
	}
	if effects.Has(sqlscan.ReadsStatements) {
		c.Pins.MayCreate(pins.Statement)
	}
	// A lock that the query has yet to take is not among those that Unpins puts in doubt.
	if effects.Has(sqlscan.Locks) || effects.Has(sqlscan.Unpins) && found.Has(sqlscan.Lock) {
		c.Pins.MayCreate(pins.Lock)
	}
	if effects.Has(sqlscan.Unpins) {
		c.Pins.MayRemove(pins.Objects | pins.Lock)
	}
	if effects.Has(sqlscan.Taints) {
		c.Pins.Pin(pins.Taint)
	}
	if effects.Has(sqlscan.DrawsSequences) {
		c.sequences.drew()
	}
	if effects.Has(sqlscan.ListensOpaquely) {
		c.Channels.MayChangeUnseen()
	}
}

// ExpectEnd is the part of Expect that holds for each Execute of a portal.
func (c *Client) ExpectEnd(found *sqlscan.Result) {
	if found.Has(sqlscan.Rollback, sqlscan.RollbackTo, sqlscan.PrepareTransaction) {
		c.MayUndo()
	}
	if found.Has(sqlscan.Commit, sqlscan.Rollback, sqlscan.PrepareTransaction) {
		c.tx.MayEndBlock()
	}
}

// MayUndo follows an error or a rollback.
func (c *Client) MayUndo() {
	c.Settings.MayUndo()
	if c.tx.Effects().Has(sqlscan.Alters) {
		c.backend.DoubtTypes()
	}
}

func (c *Client) mayChangeSetting(name string) { c.Expect(&sqlscan.Result{Settings: []string{name}}) }

// ExpectBind is Expect for a Bind, of which rest follows the names. It returns the statement to remember for the portal, or nil.
func (c *Client) ExpectBind(st *Statement, portal, rest []byte, whole bool) *Statement {
	found := st.Found
	c.Expect(c.Expand(found))
	if len(portal) > 0 && found.Has(sqlscan.Lock, sqlscan.Unlock, sqlscan.UnlockAll, sqlscan.SetConfig) {
		c.Expect(found.Unwatched()) // FETCH can run a named portal
	}
	c.expectBoundSettings(found, rest, whole)
	switch {
	case len(found.Statements)+len(found.Executes)+found.Notifies == 0 && !found.Begins:
		return nil
	case len(found.Statements) == 0 || found.Statements[0].Parameter == 0:
		return st
	}
	bound := &Statement{Text: st.Text, Found: found.Clone()}
	call := &bound.Found.Statements[0]
	if values := boundValues(rest, call.Parameter); len(values) == call.Parameter {
		call.Target = procid.Parse(values[call.Parameter-1])
	}
	return bound
}

// expectBoundSettings reads the names of settings from the parameters of a Bind.
func (c *Client) expectBoundSettings(found *sqlscan.Result, rest []byte, whole bool) {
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
	c.Expect(&bound)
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
		rest = rest[4:]
		if size > len(rest) {
			break
		}
		values, rest = append(values, rest[:size]), rest[size:]
	}
	return values
}
