package session

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// maxKnownText bounds the text of a statement that is remembered.
const maxKnownText = 256

func isAnswerable(kind sqlscan.Kind) bool {
	return kind >= sqlscan.Set && kind <= sqlscan.DiscardAll || kind == sqlscan.CloseAll || kind == sqlscan.Discard || kind == sqlscan.UnlockAll
}

func onlySets(found *sqlscan.Result) bool {
	return found.Count == len(found.Statements) && !slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		return statement.Kind < sqlscan.Set || statement.Kind > sqlscan.ResetAll
	})
}

// knownKey returns the key under which a statement's outcome is remembered, or nothing if it may have another next time.
func (s *ledger) knownKey(statement sqlscan.Statement, query string) string {
	if !statement.Literal || statement.Local || statement.Via != "" || statement.End > len(query) || statement.End-statement.Start > maxKnownText {
		return ""
	}
	text := query[statement.Start:statement.End]
	switch name := statement.Name; {
	case !pgtext.IsASCII(text) || strings.Contains(text, `\`):
		return ""
	case statement.Kind != sqlscan.Set && statement.Kind != sqlscan.Reset && statement.Kind != sqlscan.SetDefault:
	case name == "datestyle" && statement.Kind == sqlscan.Set:
		// A value may leave the style or the order as it was.
		if statement.Index > 0 || s.tx.status != txIdle || s.backend != nil && s.backend.Pending()[0].Kind != 'Q' {
			return ""
		}
		return text + end + s.settings.Parameter("DateStyle")
	case name == "search_path" && s.settings.Current().Has("quote_all_identifiers"):
		return ""
	case name == settings.Role, name == settings.Authorization && statement.Kind != sqlscan.Set:
	case !settings.SelfContained(name) && !s.scanner.view.IsPlaceholder(name):
		return ""
	}
	return text
}

// knows returns the value that a statement would set, if it can be answered here.
func (s *ledger) knows(statement sqlscan.Statement, found *sqlscan.Result, query string) (value string, known bool) {
	// Only a backend can be rid of what the scanner has not seen.
	trusted := !s.config.Pool.Strict.Load() && s.scanner.view.State != catalog.Unsure
	switch statement.Kind {
	case sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll:
		return "", true
	case sqlscan.Set:
		known = statement.Name != settings.Role // which rests on memberships
	case sqlscan.Reset, sqlscan.SetDefault:
		known = s.settings.CanReset(statement.Name)
	case sqlscan.DiscardAll:
		known = trusted && found.Count == 1 && s.settings.CanReset("")
	case sqlscan.ResetAll, sqlscan.CloseAll, sqlscan.Discard, sqlscan.UnlockAll:
		known = trusted && !statement.Aliased
	}
	// A RESET reports values of the start-up packet, which only Postgres can convert.
	if !known || s.backend != nil || !s.scanner.encodings.Same(s.settings.Startup().Key()) {
		return "", false
	}
	return s.config.Pool.known.get(s.knownKey(statement, query))
}
