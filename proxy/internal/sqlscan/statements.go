package sqlscan

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// verb is the first word of a statement, where that word matters.
type verb uint8

const (
	otherVerb verb = iota
	listenVerb
	unlistenVerb
	commitVerb
	rollbackVerb
	savepointVerb
	releaseVerb
	setVerb
	resetVerb
	discardVerb
	prepareVerb
	deallocateVerb
	copyVerb
	closeVerb
	loadVerb
	doVerb
	createVerb
	alterVerb
	dropVerb
	explainVerb
	executeVerb
	refreshVerb
)

func verbOf(text []byte) verb {
	switch string(text) {
	case "listen":
		return listenVerb
	case "unlisten":
		return unlistenVerb
	case "commit", "end":
		return commitVerb
	case "rollback", "abort":
		return rollbackVerb
	case "savepoint":
		return savepointVerb
	case "release":
		return releaseVerb
	case "set":
		return setVerb
	case "reset":
		return resetVerb
	case "discard":
		return discardVerb
	case "prepare":
		return prepareVerb
	case "deallocate":
		return deallocateVerb
	case "copy":
		return copyVerb
	case "close":
		return closeVerb
	case "load":
		return loadVerb
	case "do":
		return doVerb
	case "create":
		return createVerb
	case "alter":
		return alterVerb
	case "drop":
		return dropVerb
	case "explain":
		return explainVerb
	case "execute":
		return executeVerb
	case "refresh":
		return refreshVerb
	}
	return otherVerb
}

// tokens is the rest of a statement's head.
type tokens []token

// skip drops the given words if the tokens start with them.
func (t *tokens) skip(words ...string) bool {
	for i, text := range words {
		if i >= len(*t) || !(*t)[i].is(word, text) {
			return false
		}
	}
	*t = (*t)[len(words):]
	return true
}

// skipNoise drops a word that may precede a name, unless it is the name.
func (t *tokens) skipNoise(text string) {
	if len(*t) > 1 {
		t.skip(text)
	}
}

func (t tokens) startsWith(words ...string) bool { return t.skip(words...) }

func (t tokens) startsWithName() bool {
	return len(t) > 0 && (t[0].kind == word || t[0].kind == name)
}

func (s *Scanner) classify() {
	if s.verb == otherVerb {
		return
	}
	rest, r := tokens(s.head[1:]), &s.result
	switch s.verb {
	case listenVerb, unlistenVerb:
		s.classifyListen(rest)
	case commitVerb, rollbackVerb:
		s.classifyEnd(rest)
	case savepointVerb:
		s.named(Savepoint, rest)
	case releaseVerb:
		rest.skipNoise("savepoint")
		s.named(Release, rest)
	case setVerb:
		s.classifySet(rest)
	case resetVerb:
		s.classifyReset(rest)
	case discardVerb:
		r.Effects |= Unpins
		if rest.startsWith("all") {
			s.found(Statement{Kind: DiscardAll})
		} else if len(rest) == 1 && !rest.startsWith("plans") {
			s.found(Statement{Kind: Discard})
		}
	case prepareVerb:
		if len(rest) > 1 && rest[0].is(word, "transaction") && rest[1].kind == literal {
			s.found(Statement{Kind: PrepareTransaction})
		} else {
			s.named(Prepare, rest[:min(1, len(rest))])
		}
	case deallocateVerb:
		r.Effects |= Unpins
		if rest.skipNoise("prepare"); rest.startsWith("all") {
			s.found(Statement{Kind: DeallocateAll})
		} else {
			s.named(Deallocate, rest)
		}
	case copyVerb:
		s.found(Statement{Kind: Copy})
	case executeVerb:
		if s.nesting == 0 && rest.startsWithName() {
			add(r, &r.runs, Statement{Name: string(rest[0].text), Index: r.Count, Start: s.start, End: s.end, AfterBegin: r.Begins})
		}
	case closeVerb:
		if r.Effects |= Unpins; rest.startsWith("all") {
			s.found(Statement{Kind: CloseAll})
		}
	case loadVerb:
		if len(rest) == 1 && rest[0].kind == literal {
			r.Effects |= Taints
		}
	case doVerb:
		if len(rest) > 0 && (rest[0].kind == literal || rest.startsWith("language")) || len(rest) == 0 {
			s.classifyDo(rest)
		}
	case refreshVerb:
		if rest.startsWith("materialized") {
			r.Effects |= RunsUnread
		}
	case createVerb, alterVerb, dropVerb:
		s.classifyDefinition(rest)
	}
}

// classifyDo takes a block for read only if it is PL/pgSQL in one string without escapes.
func (s *Scanner) classifyDo(rest tokens) {
	s.result.Effects |= AnyCode
	read, bodies := s.nesting < maxNesting, 0
	for ; len(rest) > 0; rest = rest[1:] {
		if len(rest) > 1 && rest.skip("language") {
			read = read && string(rest[0].text) == "plpgsql"
		} else {
			read = read && !rest[0].inexact
			bodies++
		}
	}
	if !read || bodies > 1 {
		s.result.Effects |= ComputesSQL
	}
}

func (s *Scanner) found(statement Statement) {
	statement.AfterBegin = s.result.Begins
	statement.Index, statement.Start, statement.End, statement.Literal = s.result.Count, s.start, s.end, !s.relative
	add(&s.result, &s.result.Statements, statement)
}

// named records a statement whose rest should be one name, and reports whether that name is exact.
func (s *Scanner) named(kind Kind, rest tokens) bool {
	statement := Statement{Kind: kind}
	if rest.startsWithName() {
		t := rest[0]
		statement.Name = string(t.text)
		statement.Exact = len(rest) == 1 && !t.inexact && len(t.text) > 0 && (t.kind == name || !pgtext.IsReserved(t.text))
	}
	s.found(statement)
	return statement.Exact
}

func (s *Scanner) classifyListen(rest tokens) {
	kind := Listen
	if s.verb == unlistenVerb {
		if len(rest) == 1 && rest[0].is(symbol, "*") {
			s.found(Statement{Kind: UnlistenAll, Exact: true})
			return
		}
		kind = Unlisten
	}
	if !s.named(kind, rest) {
		s.result.Effects |= ListensOpaquely
	}
}

func (s *Scanner) classifyEnd(rest tokens) {
	_ = rest.skip("work") || rest.skip("transaction")
	switch {
	case rest.startsWith("prepared"): // concerns another transaction
	case s.verb == commitVerb:
		s.found(Statement{Kind: Commit, Chain: rest.startsWith("and", "chain")})
	case rest.skip("to"):
		rest.skipNoise("savepoint")
		s.named(RollbackTo, rest)
	default:
		s.found(Statement{Kind: Rollback})
	}
}

func (s *Scanner) classifySet(rest tokens) {
	local := false
	if len(rest) > 1 && !assigns(rest[1:]) && !rest[1].is(symbol, ".") && !rest.startsWith("session", "authorization") {
		if local = rest.skip("local"); !local {
			rest.skip("session")
		}
	}
	setting, exact := rest.skipSetting()
	exact = exact && (len(rest) > 0 || s.tokens == len(s.head)) // or else the name may go on
	assignment := assigns(rest)
	if assignment {
		rest = rest[1:]
	} else if setting == "transaction" || setting == "constraints" {
		return
	}
	toDefault := len(rest) == 1 && (rest[0].is(word, "default") || !assignment && setting == "timezone" && rest[0].is(word, "local")) ||
		len(rest) == 0 && setting == "client_encoding" || len(rest) == 1 && setting == "datestyle" && strings.EqualFold(string(rest[0].text), "default")
	if !toDefault {
		s.classifyReadOnly(setting, rest)
	}
	if toDefault {
		s.found(Statement{Kind: SetDefault, Name: setting, Exact: exact, Local: local})
	}
	switch {
	case local && !exact:
		s.result.Effects |= SetsIdentity
	case local:
		s.result.Effects |= effectsOfLocalSetting(setting)
	case setting == "" && s.nesting == 0: // a syntax error
	case exact && s.nesting == 0 && (assignment || toDefault || setting == "role" || setting == "timezone" || setting == "client_encoding"):
		s.result.Effects |= effectsOfAnyChange(setting)
		if !toDefault {
			s.found(Statement{Kind: Set, Name: setting, Exact: true})
		}
	case exact:
		s.addSetting(setting)
	default:
		s.result.Effects |= SetsBuiltin | SetsUnknown
		s.result.partialSetting = s.result.partialSetting || strings.HasSuffix(setting, ".") && len(rest) == 0
	}
}

func (s *Scanner) classifyReset(rest tokens) {
	if rest.startsWith("all") {
		s.result.Effects |= SetsPath | SetsDialect
		s.found(Statement{Kind: ResetAll})
		return
	}
	setting, exact := rest.skipSetting()
	exact = exact && s.tokens == len(s.head)
	s.result.Effects |= effectsOfSetting(setting) & (SetsPath | SetsDialect)
	s.found(Statement{Kind: Reset, Name: setting, Exact: exact})
	if !exact {
		s.result.Effects |= SetsBuiltin
	}
}

func assigns(rest tokens) bool {
	return len(rest) > 0 && (rest[0].is(symbol, "=") || rest[0].is(word, "to"))
}

// skipSetting reads the name of a setting, or the words that SQL has for it.
func (t *tokens) skipSetting() (setting string, exact bool) {
	switch {
	case t.skip("time", "zone"):
		return "timezone", true
	case t.skip("session", "authorization"):
		return "session_authorization", true
	}
	exact = true
	for t.startsWithName() {
		setting += string((*t)[0].text)
		exact = exact && !(*t)[0].inexact
		if *t = (*t)[1:]; len(*t) == 0 || !(*t)[0].is(symbol, ".") {
			if setting == "names" {
				return "client_encoding", true
			}
			// In a format string, SET app.user_%s names a setting only in part.
			return pgtext.Fold(setting), exact && (len(*t) == 0 || !(*t)[0].is(symbol, "%"))
		}
		setting += "."
		*t = (*t)[1:]
	}
	return pgtext.Fold(setting), false
}

func (s *Scanner) classifyDefinition(rest tokens) {
	r := &s.result
	if s.verb == dropVerb {
		r.Effects |= Unpins
	}
	if s.verb != createVerb {
		r.Effects |= Alters
	}
	if s.verb == createVerb && createsIfMissing(rest) {
		r.Effects |= CreatesIfMissing
	}
	if s.definesFunction() {
		r.Effects &^= runsHidden &^ s.before
		r.Waits = s.waited
	}
	rest.skip("or", "replace")
	switch {
	case rest.startsWith("database"):
		r.Effects |= NeedsDatabaseAlone
	case s.verb == dropVerb: // which can only take effects away
	case s.usesKnown, rest.startsWith("recursive"), rest.startsWith("schema"), len(rest) > 1 && rest[1].is(word, "view"),
		rest.startsWith("event", "trigger"), rest.startsWith("function"), rest.startsWith("procedure"), rest.startsWith("routine"), rest.startsWith("extension"),
		rest.startsWith("trigger"), rest.startsWith("constraint", "trigger"), rest.startsWith("view"), rest.startsWith("rule"),
		rest.startsWith("policy"), rest.startsWith("table"), rest.startsWith("unlogged", "table"), rest.startsWith("foreign", "table"):
		r.Effects |= DefinesFunctions | Alters // a new object can hide one that a plan uses
	}
}

func createsIfMissing(rest tokens) bool {
	for ; rest.startsWithName() && !rest.startsWith("temp") && !rest.startsWith("temporary"); rest = rest[1:] {
		if rest.skip("if", "not", "exists") {
			return len(rest) == 0 || string(rest[0].text) != "pg_temp"
		}
	}
	return false
}
