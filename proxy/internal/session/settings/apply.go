package settings

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// The names of the settings that decide whose rights a session has.
const (
	Role          = "role"
	Authorization = "session_authorization"
)

const searchPath = "search_path"

// afterReset is the value of a custom setting that has been reset. It goes on existing, unlike one that was never set.
var afterReset = pgtext.Hidden + "reset"

// maxResets is how many settings are reset by name before RESET ALL is cheaper.
const maxResets = 3

// appliedLast has the privileges, so that they do not forbid the rest, and then the timeouts, so that they do not hit it.
var appliedLast = []string{Authorization, Role, "statement_timeout", "transaction_timeout"}

func isCustom(name string) bool { return strings.Contains(name, ".") }

func isPrivilege(name string) bool { return name == Role || name == Authorization }

// Privileges returns what RESET ALL leaves of a set.
func (s Set) Privileges() Set { return s.only(func(name, _ string) bool { return isPrivilege(name) }) }

// Difference returns the statements that turn a backend with one set of settings into one with another.
func Difference(from, to Set) (statements []string) {
	if from == to {
		return nil
	}
	if from.Has(Authorization) {
		statements = append(statements, "SET SESSION AUTHORIZATION DEFAULT")
	}
	if from.Has(Authorization) || from.Has(Role) {
		statements, from = append(statements, "RESET ROLE"), from.Without(Authorization).Without(Role)
	}
	var resets []string
	for name, value := range from.Changes(to) {
		if value != afterReset && len(resets) <= maxResets && !to.Has(name) {
			resets = append(resets, Statement(name, afterReset, false))
		}
	}
	if len(resets) > maxResets {
		resets, from = []string{"RESET ALL"}, Set{}
	}
	statements = append(statements, resets...)
	var last [4]string
	for name, value := range to.Changes(from) {
		if at := slices.Index(appliedLast, name); at >= 0 {
			last[at] = Statement(name, value, false)
		} else {
			statements = append(statements, Statement(name, value, false))
		}
	}
	return append(statements, slices.DeleteFunc(last[:], func(sql string) bool { return sql == "" })...)
}

// isPlainList reports whether value is a list of names that SET would print the same way.
func isPlainList(value string) bool {
	for name := range strings.SplitSeq(strings.TrimPrefix(value, `"$user", `), ", ") {
		if !pgtext.IsBare(name) {
			return false
		}
	}
	return true
}

// Statement returns the statement that gives a setting its value. It prefers SET, which needs no plan and takes no snapshot.
func Statement(name, value string, local bool) string {
	scope, isLocal, sql := "", "false", pgtext.Value(value)
	if local {
		scope, isLocal = "LOCAL ", "true"
	}
	canSet := pgtext.IsASCII(name) && pgtext.IsASCII(value) && len(name) <= pgtext.MaxName && name != ""
	switch {
	case value == afterReset && canSet:
		sql = "DEFAULT"
	case value == afterReset:
		sql = "NULL"
	case name == "search_path" || name == "temp_tablespaces" || strings.HasSuffix(name, "_libraries"):
		// For a list of names, SET would take one literal as one name.
		if canSet = canSet && isPlainList(value); canSet {
			sql = "'" + strings.ReplaceAll(strings.ReplaceAll(value, `"`, ""), ", ", "','") + "'"
		}
	}
	if !canSet {
		return "SELECT pg_catalog.set_config(" + pgtext.Value(name) + "," + sql + "," + isLocal + ")"
	}
	return "SET " + scope + pgtext.Name(name) + " TO " + sql
}

// Switch returns the statements that change from one Dialect to another until the transaction ends.
func Switch(from, to Set) (statements []string) {
	for name := range from.All() {
		if !to.Has(name) {
			statements = append(statements, Statement(name, afterReset, true))
		}
	}
	for name, value := range to.Changes(from) {
		statements = append(statements, Statement(name, value, true))
	}
	return statements
}

// Shown returns the value of name, or nothing if it has none or has been reset.
func (s Set) Shown(name string) string { return strings.TrimPrefix(s.Get(name), afterReset) }
