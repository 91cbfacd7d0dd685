package session

import (
	"encoding/binary"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// expect tells the parts what a statement that is about to run may do out of sight of its command tags.
func (s *ledger) expect(found *sqlscan.Result) {
	s.expectEnd(found)
	effects := found.Effects
	for _, name := range found.Settings {
		if !s.scanner.encodings.Same(name) || !s.settings.MayChange(name) {
			effects |= sqlscan.SetsUnknown
		}
	}
	s.tx.effects |= effects & (sqlscan.SetsUnknown | sqlscan.DefinesFunctions | sqlscan.Alters | sqlscan.Creates | sqlscan.SetsDialect)
	if effects.Has(sqlscan.SetsBuiltin) {
		s.settings.MayChangeAny()
	}
	if effects.Has(sqlscan.Pins) {
		s.pins.MayCreate(pins.Objects)
	}
	if effects.Has(sqlscan.ReadsStatements) {
		s.pins.MayCreate(pins.Statement)
	}
	// A lock that the query has yet to take is not among those that Unpins puts in doubt.
	if effects.Has(sqlscan.Locks) || effects.Has(sqlscan.Unpins) && has(found, sqlscan.Lock) {
		s.pins.MayCreate(pins.Lock)
	}
	if effects.Has(sqlscan.Unpins) {
		s.pins.MayRemove(pins.Objects | pins.Lock)
	}
	if effects.Has(sqlscan.Taints) {
		s.pins.Pin(pins.Taint)
	}
	if effects.Has(sqlscan.DrawsSequences) {
		s.drew()
	}
	if effects.Has(sqlscan.NeedsDatabaseAlone) {
		s.announcer.Announce(DatabaseWanted)
	}
	if effects.Has(sqlscan.ListensOpaquely) {
		s.channels.MayChangeUnseen()
		s.backend.listens = true
		s.tx.hear().SetLate() // even if a later LISTEN names the channel in time
	}
}

func (s *ledger) expectEnd(found *sqlscan.Result) {
	if has(found, sqlscan.Rollback, sqlscan.RollbackTo, sqlscan.PrepareTransaction) {
		s.settings.MayUndo()
	}
	if has(found, sqlscan.Commit, sqlscan.Rollback, sqlscan.PrepareTransaction) {
		s.tx.unanswered |= endsBlock
	}
}

// expectBoundSettings reads the names of settings from the parameters of a Bind.
func (s *ledger) expectBoundSettings(found *sqlscan.Result, rest []byte, whole bool) {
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

// followEffects turns what the transaction's effects leave behind into pins and suspicions, once.
func (s *ledger) followEffects() {
	if s.tx.retries > 0 {
		return
	}
	if s.tx.effects.Has(sqlscan.SetsUnknown) {
		s.pins.Pin(pins.Setting)
	} else if s.settings.ResetsAll() {
		s.pins.Unpin(pins.Setting)
	}
	if traits := s.settings.Traits(); traits.TempFirst || traits.TempInPath && s.tx.effects.Has(sqlscan.Creates) {
		s.pins.MayCreate(pins.Temp)
	}
}

// announceDDL tells the catalog of what the transaction may have committed.
func (s *ledger) announceDDL() {
	if s.tx.effects.Has(sqlscan.Alters) {
		s.config.Catalog.Alter()
	}
	if s.tx.effects.Has(sqlscan.DefinesFunctions) {
		s.config.Catalog.Invalidate()
	}
}
