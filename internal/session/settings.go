package session

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

const (
	role          = "role"
	authorization = "session_authorization"
	timeout       = "statement_timeout"
	onLoss        = "pgherald.on_loss"
)

// maxCustomSettings bounds the custom settings that are carried; a client with more is pinned.
const maxCustomSettings = 1000

// state is what a session carries from backend to backend, and what keeps it on one.
type state struct {
	startup    *pairs // what RESET returns to
	settings   *pairs // names in lower case, values in the server's encoding
	parameters *pairs // as the client has been told
	dialect    sqlscan.Dialect

	serverEncoding string

	// effects and customNames say what may have changed since the session last settled.
	effects     sqlscan.Effects
	customNames []string
	// statementsChanged is set while a change to the prepared statements could still be undone.
	statementsChanged bool
	failure           bool // an error has come since the last ReadyForQuery
	erred             bool // or since the session last settled
	mayCommit         bool // an unanswered message may end the transaction block
	resetAll          bool // a RESET ALL will commit with this batch, if that succeeds

	pins             pins
	hiddenStatements []string
}

// note records what a statement that is about to run may do.
func (s *Session) note(found *sqlscan.Result) {
	s.noteEnd(found)
	s.effects |= found.Effects &^ (sqlscan.ReadsSequences | sqlscan.DrawsSequences | sqlscan.NeedsDatabaseAlone | sqlscan.ReadsChannels)
	if found.Effects.Has(sqlscan.DrawsSequences) {
		s.backend.sequences.own = true
	}
	if found.Effects.Has(sqlscan.NeedsDatabaseAlone) {
		s.host.Announce(DatabaseWanted)
	}
	if found.Effects.Has(sqlscan.ListensOpaquely) {
		s.listenOpaquely()
	}
	for _, name := range found.Settings {
		switch {
		case slices.Contains(s.customNames, name):
		case len(s.customNames) >= maxCustomSettings || !s.readsAsWritten([]byte(name)):
			s.effects |= sqlscan.SetsUnknown
		default:
			s.customNames = append(s.customNames, name)
		}
	}
	if s.effects.Has(sqlscan.SetsUnknown) {
		s.resetAll = false
	}
}

func (s *Session) noteEnd(found *sqlscan.Result) {
	s.resetAll = s.resetAll && !has(found, sqlscan.Rollback, sqlscan.RollbackTo)
	s.mayCommit = s.mayCommit || has(found, sqlscan.Commit, sqlscan.Rollback, sqlscan.PrepareTransaction)
}

// applySettings is the step after which the backend's settings are the client's.
// It waits for the answer: no query may run under another client's role.
func (s *Session) applySettings(m *message) bool {
	b, wanted := s.backend, s.settings
	if b.settings.equal(wanted) {
		return true
	}
	if !s.drain() {
		return false
	}
	if wanted.has("temp_buffers") && b.usedTemp && !s.busy {
		s.release(Discard)
		return s.acquire() && s.applySettings(m)
	}
	statements := replaySQL(b.settings, wanted)
	if !s.outsideTransaction() {
		// Only DISCARD ALL in a pipeline leads here. It has committed, and so must these, or the rest of the batch could undo them.
		s.effects |= sqlscan.SetsBuiltin
		s.runInline(m, statements, func() {
			b.settings = wanted
			b.sync()
			s.hold = holdAll
		})
		return false
	}
	s.ask(statements, func(_ [][]string, err error) {
		switch {
		case err == nil:
			b.settings, b.known = wanted, b.parameters
		case b.leases > 1 && !s.busy && s.retries < maxRetries && (s.phase != starting || errorCode(err) == "57014"):
			// The previous client's timeout may be the cause.
			s.retries++
			s.release(Discard)
		case s.phase == starting:
			s.disconnect(LoginFailed, err)
		default:
			s.disconnect(StateLost, wire.Errorf(errorCode(err), "the session's settings can no longer be applied: %s", messageOf(err)))
		}
	})
	return false
}

// replaySQL returns the statements that turn one set of settings into another.
func replaySQL(from, to *pairs) (statements []string) {
	if from.has(role) || from.has(authorization) {
		statements = append(statements, "SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE")
	}
	if slices.ContainsFunc(from.all(), func(p Pair) bool { return !to.has(p.Name) && p.Name != role && p.Name != authorization }) {
		statements, from = append(statements, "RESET ALL"), nil
	}
	// Privileges go last, so that they do not forbid the rest, and then the timeout, so that it does not hit it.
	last := []string{authorization, role, timeout}
	for _, p := range to.all() {
		if old, found := from.get(p.Name); (!found || old != p.Value) && !slices.Contains(last, p.Name) {
			statements = append(statements, setSQL(p, false))
		}
	}
	for _, name := range last {
		if value, found := to.get(name); found {
			statements = append(statements, setSQL(Pair{name, value}, false))
		}
	}
	return statements
}

// setSQL prefers SET, which needs no plan and takes no snapshot.
func setSQL(p Pair, local bool) string {
	// For a list of names, SET would take the whole value as one name.
	isList := p.Name == "search_path" || p.Name == "temp_tablespaces" || strings.HasSuffix(p.Name, "_libraries")
	scope, isLocal := "", "false"
	if local {
		scope, isLocal = "LOCAL ", "true"
	}
	if isList || !isASCII(p.Name+p.Value) || len(p.Name) > maxName || p.Name == "" {
		return "SELECT pg_catalog.set_config(" + textValue(p.Name) + "," + textValue(p.Value) + "," + isLocal + ")"
	}
	return "SET " + scope + quoteName(p.Name) + " TO " + textValue(p.Value)
}

// restoreSQL returns what must follow a statement for its default to be the value of the start-up packet.
func (s *Session) restoreSQL(statement sqlscan.Statement) (statements []string) {
	for _, p := range s.startup.all() {
		switch statement.Kind {
		case sqlscan.ResetAll:
			if p.Name != role {
				statements = append(statements, setSQL(p, false))
			}
		case sqlscan.Reset, sqlscan.SetDefault:
			if p.Name == statement.Name {
				statements = append(statements, setSQL(p, statement.Local))
			}
		}
	}
	return statements
}

// reportParameters tells the client of the parameters that differ from what it knows.
func (s *Session) reportParameters() {
	if b := s.backend; !s.parameters.equal(b.parameters) {
		s.sendParameters(b.parameters)
	}
}

func (s *Session) sendParameters(parameters *pairs) {
	for _, p := range parameters.all() {
		if old, found := s.parameters.get(p.Name); !found || old != p.Value {
			s.send('S', p.Name, end, p.Value, end)
		}
	}
	s.parameters = parameters
	conforming, _ := parameters.get("standard_conforming_strings")
	s.dialect.BackslashQuotes = conforming == "off"
	s.dialect.Encoding, _ = parameters.get("client_encoding")
	s.serverEncoding, _ = parameters.get("server_encoding")
}

func (s *Session) warnsOnLoss() bool {
	value, _ := s.settings.get(onLoss)
	return strings.EqualFold(value, "warn") || s.config.WarnOnLoss && !strings.EqualFold(value, "close")
}

func checkOnLoss(settings *pairs) error {
	value, _ := settings.get(onLoss)
	if value == "" || strings.EqualFold(value, "warn") || strings.EqualFold(value, "close") {
		return nil
	}
	err := wire.Errorf("22023", "invalid value for parameter %q: %q", onLoss, value)
	err.Hint = "Available values: close, warn."
	return err
}
