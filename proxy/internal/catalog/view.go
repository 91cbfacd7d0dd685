package catalog

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// LoginTrigger is the name under which a view has the effects of the login event triggers.
const LoginTrigger = "login trigger"

// unnamedCode is the name under which it has those of operators, casts, types, operator classes and other event triggers.
const unnamedCode = "code that runs without being named"

// State is how far a View can be trusted.
type State uint8

const (
	// Unsure is a view that is unreadable, cut short, too old, or older than DDL that has passed.
	Unsure State = iota
	// Complete is one that is less than a second old.
	Complete
	// Resting is one that nobody has needed lately. Await brings it up to date.
	Resting
)

// View is what one read has found. It is immutable.
type View struct {
	State     State
	Functions sqlscan.Functions
	// Edition changes with Functions. It is 0 until the first read has succeeded.
	Edition uint64
	// PrivatePlans is set if an IMMUTABLE function is not known to be pure. A plan may then
	// hold a value of the session that made it, and so must not serve another client.
	PrivatePlans bool
	// Untraceable is set if a name with an effect can run without being named: through an operator,
	// a cast, a type or domain, an operator class or an event trigger on DDL. It changes the Edition.
	Untraceable bool
	// TypesVersion changes whenever a type that a PL/pgSQL function declares has changed. It is 0 until the first read.
	TypesVersion uint64
	// DeclaresTypes is set if a PL/pgSQL function declares %TYPE, %ROWTYPE, or a user's type or table.
	DeclaresTypes bool
	// PathMatters is set if search_path decides which type such a declaration means.
	PathMatters bool
	// FoldsForGood is set if such a value may also stay where no DISCARD reaches: in the check of a domain or the expression of an index.
	FoldsForGood bool
	// HasCode is set if the database has functions of its own, whose plans a backend keeps.
	HasCode bool
	// HasInterpreter is set if a language such as PL/Python is installed, whose global variables last as long as a backend.
	HasInterpreter bool
	// SettingNames has up to 64 custom settings that functions and policies read, sorted and in lower case.
	SettingNames []string
	// extensions has the prefixes of the settings of the libraries that every backend loads.
	extensions []string
}

// IsPlaceholder reports whether a setting is known to be one of the application's own, whose value nothing checks.
func (v *View) IsPlaceholder(name string) bool {
	prefix, _, custom := strings.Cut(name, ".")
	return custom && v.Edition > 0 && !slices.Contains(v.extensions, prefix)
}

// HasDblink reports whether SQL can open connections that last as long as its backend.
func (v *View) HasDblink() bool { return v.Functions["dblink_connect"] != nil }
