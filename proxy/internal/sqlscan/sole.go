package sqlscan

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// sole follows a statement that may be SELECT and one call, with nothing else but a name for its column. Each row
// of such a statement is the result of the call, which tells what it has done better than any effect could.
type sole struct {
	kind    Kind // of the call, or Other
	setting string
	opened  int  // the number of its first parenthesis among the statement's tokens
	closed  int  // and of its last
	tail    bool // something other than AS follows that
}

// soleEffects are those of the call, if the statement turns out to have more.
var soleEffects = map[Kind]Effects{Lock: Locks, Unlock: Unpins, UnlockAll: Unpins}

// call records the name of a function that is of some kind if it stands alone.
func (s *Scanner) call(kind Kind) {
	first := s.tokens == 2 || s.tokens == 4 && s.previous == dotSymbol
	if s.nesting == 0 && s.atItem && first && s.subqueries&1 != 0 && s.verb == otherVerb {
		s.sole = sole{kind: kind, opened: s.tokens + 1}
	} else {
		s.result.Effects |= soleEffects[kind]
	}
}

// watchSole sees each token behind the function's name.
func (s *Scanner) watchSole(t *token) {
	switch call := &s.sole; {
	case s.tokens == call.opened:
		call.tail = !t.is(symbol, "(")
	case call.closed == 0 && s.parens == 1 && t.is(symbol, ")"):
		call.closed = s.tokens
	case call.closed > 0:
		call.tail = call.tail || s.tokens > call.closed+2 || s.tokens == call.closed+1 && !t.is(word, "as")
	}
}

// setsAlone takes a call of set_config if it is the statement's sole call, and of a custom setting for the session.
func (s *Scanner) setsAlone(call setConfig) bool {
	if s.sole.kind != SetConfig || call.parens != 1 || s.sole.closed != s.tokens || !call.session || !strings.Contains(call.name, ".") {
		return false
	}
	s.sole.setting = call.name
	return true
}

func (s *Scanner) endSole() {
	switch call := s.sole; {
	case call.kind == Other, call.kind == SetConfig && call.setting == "":
	case call.closed > 0 && !call.tail:
		s.found(Statement{Kind: call.kind, Name: pgtext.Fold(call.setting), Exact: true, Aliased: s.tokens > call.closed})
	case call.kind == SetConfig:
		s.addSetting(call.setting)
	default:
		s.result.Effects |= soleEffects[call.kind]
	}
}
