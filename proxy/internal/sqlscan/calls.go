package sqlscan

import (
	"bytes"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// cue is what the next token needs to know of the one before it.
type cue uint8

const (
	noCue cue = iota
	beginWord
	asWord
	withWord
	insertWord
	executeWord
	formatWord
	readWord
	setConfigWord
	beforeTemp // TEMP is a keyword behind this word
	beforeItem // an item of a select list or a FROM list starts behind this token
	catalogWord
	dotSymbol
	openParen
	closeParen
	fieldDot // in (x).f, which calls f(x)
)

// calls finds the words that matter wherever in a statement they stand.
type calls struct {
	previous   cue
	callee     *Result // what the previous word does if a parenthesis follows
	dynamicSQL bool    // a string here is the start of what EXECUTE runs
	writes     bool    // the statement so far has a word that makes triggers fire
	usesKnown  bool    // it has the name of a function or a relation that has an effect
	atItem     bool    // a name here, qualified or not, starts an item
	subqueries uint64  // bit n: the nth open parenthesis holds a SELECT
	channels   int     // tokens of `pg_listening_channels ( )` seen
	setConfigs []setConfig
}

// setConfig is a call of set_config whose closing parenthesis has yet to come.
type setConfig struct {
	parens    int
	argument  int
	tokens    int  // of that argument
	cast      bool // the name of a type comes next
	name      string
	parameter int
	custom    bool // its name starts with a literal that has a dot
	// Its last argument is plainly true, or plainly false.
	local, session bool
}

func (c *calls) resetCalls() { *c = calls{setConfigs: c.setConfigs[:0]} }

func (s *Scanner) watch(t *token) {
	if s.channels > 0 {
		s.watchChannelsCall(t)
	}
	if s.sole.kind != Other {
		s.watchSole(t)
	}
	if len(s.setConfigs) > 0 {
		s.watchSetConfig(t)
	}
	if s.previous == executeWord && s.nesting > 0 && s.verb != createVerb && !t.is(word, "on") && !t.is(symbol, ",") {
		s.result.Effects |= ComputesSQL // it is not the EXECUTE of CREATE TRIGGER or of GRANT
	}
	callee, next := s.callee, noCue
	s.callee = nil
	switch t.kind {
	case word, name:
		next = s.watchName(t)
	case literal:
		if bytes.HasPrefix(t.text, []byte("pg_temp")) { // as a search_path, it makes new tables temporary
			s.result.Effects |= Pins
		}
	case symbol:
		next = s.watchSymbol(t.text[0], callee)
	}
	s.dynamicSQL = next == executeWord || s.dynamicSQL && (next == formatWord || next == openParen)
	s.atItem = next == beforeItem || s.atItem && (next == catalogWord || next == dotSymbol)
	s.previous = next
}

func (s *Scanner) watchSymbol(c byte, callee *Result) cue {
	switch c {
	case '(', '[':
		s.parens++
		s.subqueries &^= 1 << s.parens
		if callee != nil {
			s.absorbCallee(callee)
		}
		if s.previous == setConfigWord {
			add(&s.result, &s.setConfigs, setConfig{parens: s.parens})
		}
		return openParen
	case ')', ']':
		s.parens = max(0, s.parens-1)
		return closeParen
	case ',':
		if s.subqueries&(1<<s.parens) != 0 {
			return beforeItem
		}
	case '.':
		if s.previous == closeParen {
			return fieldDot
		}
		return dotSymbol
	}
	return noCue
}

func (s *Scanner) watchName(t *token) cue {
	r := &s.result
	if s.previous == executeWord && (s.tokens == 2 && s.nesting != 1 || s.verb == explainVerb || s.verb == createVerb) {
		if t.inexact {
			r.Effects |= ReadsStatements
		}
		r.addExecuted(string(t.text))
	}
	if len(s.functions) > 0 || s.mentions != nil {
		s.watchUse(t)
	}
	switch string(t.text) {
	case "select":
		s.subqueries |= 1 << s.parens
		return beforeItem
	case "from", "join", "lateral", "distinct":
		return beforeItem
	case "begin":
		return beginWord
	case "as":
		return asWord
	case "with":
		return withWord
	case "execute":
		if t.kind == word && s.previous != dotSymbol && s.previous != fieldDot {
			return executeWord
		}
	case "read":
		return readWord
	case "write":
		if s.previous == readWord {
			s.watchReadWrite()
		}
	case "format":
		return formatWord
	case "set_config":
		s.call(SetConfig)
		return setConfigWord
	case "pg_catalog":
		return catalogWord
	case "insert", "merge":
		s.writes = true
		return insertWord
	case "update", "delete", "truncate", "copy":
		s.writes = true
	case "create", "into":
		if s.previous != insertWord {
			r.Effects |= Creates
			return beforeTemp
		}
	case "local", "global", "replace":
		return beforeTemp
	case "notify", "pg_notify":
		if s.tokens == 1 || t.text[0] == 'p' {
			r.Notifies++
		}
	case "temp", "temporary":
		if s.previous == beforeTemp {
			r.Effects |= Pins
		}
	case "hold":
		if s.previous == withWord {
			r.Effects |= Pins
		}
	case "pg_advisory_xact_lock", "pg_advisory_xact_lock_shared":
		r.Waits = true
		r.Effects |= AsksForLock
	case "pg_try_advisory_xact_lock", "pg_try_advisory_xact_lock_shared":
		r.Effects |= AsksForLock
	case "pg_advisory_lock", "pg_advisory_lock_shared":
		r.Waits = true
		r.Effects |= AsksForLock
		s.call(Lock)
	case "query_to_xml", "query_to_xmlschema", "query_to_xml_and_xmlschema", "cursor_to_xml", "table_to_xml", "table_to_xml_and_xmlschema",
		"schema_to_xml", "schema_to_xml_and_xmlschema", "database_to_xml", "database_to_xml_and_xmlschema", "ts_stat", "ts_rewrite":
		r.Effects |= ComputesSQL
	case "pg_try_advisory_lock", "pg_try_advisory_lock_shared":
		r.Effects |= AsksForLock
		s.call(Lock)
	case "pg_create_physical_replication_slot", "pg_create_logical_replication_slot", "pg_copy_physical_replication_slot", "pg_copy_logical_replication_slot":
		r.Effects |= Pins
	case "pg_advisory_unlock", "pg_advisory_unlock_shared":
		s.call(Unlock)
	case "pg_advisory_unlock_all":
		s.call(UnlockAll)
	case "pg_drop_replication_slot":
		r.Effects |= Unpins
	case "setseed", "dblink_connect", "dblink_connect_u", "pg_backup_start", "pg_replication_origin_session_setup":
		r.Effects |= Taints
	case "set_limit":
		s.addSetting("pg_trgm.similarity_threshold")
	case "nextval", "setval":
		r.Effects |= DrawsSequences
	case "currval", "lastval":
		r.Effects |= ReadsSequences
	case "pg_prepared_statements":
		r.Effects |= ReadsStatements
	case "pg_settings":
		if s.writes {
			r.Effects |= SetsBuiltin
		}
	case "pg_listening_channels":
		r.Effects |= ReadsChannels
		s.channels = 1
		add(r, &r.Calls, Call{Start: t.start, End: t.end, NamesColumn: s.atItem})
	default:
		if bytes.HasPrefix(t.text, []byte("pg_temp")) {
			r.Effects |= Pins
		}
	}
	return noCue
}

func (s *Scanner) watchUse(t *token) {
	key := t.text
	if (t.inexact || s.dialect.Converted) && !pgtext.IsASCII(t.text) {
		key = []byte(beyondASCII)
	}
	if s.mentions != nil && !s.mentions[string(key)] {
		s.mentions[string(key)] = true
	}
	known := s.functions[string(key)]
	if known == nil {
		return
	}
	switch s.usesKnown = true; {
	case known.use&Named != 0, known.use&Written != 0 && s.writes, known.use&Called != 0 && s.previous == fieldDot:
		s.absorbCallee(known)
	case known.use&Called != 0:
		s.callee = known
	}
}

func (s *Scanner) watchChannelsCall(t *token) {
	call := &s.result.Calls[len(s.result.Calls)-1]
	switch {
	case s.channels == 1 && t.is(symbol, "("), s.channels == 2 && t.is(symbol, ")"):
		s.channels++
		call.End = t.end
		return
	case s.channels < 3:
		s.result.Calls = s.result.Calls[:len(s.result.Calls)-1]
	case t.is(symbol, ","), t.is(symbol, ")"):
	case t.kind != word || !pgtext.IsReserved(t.text) || t.is(word, "as") || t.is(word, "with"):
		call.NamesColumn = false
	}
	s.channels = 0
}

func (s *Scanner) endCalls() {
	if s.channels == 1 || s.channels == 2 {
		s.result.Calls = s.result.Calls[:len(s.result.Calls)-1]
	}
	if len(s.setConfigs) > 0 { // a fragment of dynamic SQL
		s.result.Effects |= SetsBuiltin | SetsUnknown
	}
}

func (s *Scanner) watchSetConfig(t *token) {
	call := &s.setConfigs[len(s.setConfigs)-1]
	outermost := s.parens == call.parens
	switch {
	case outermost && t.is(symbol, ")"):
		s.endSetConfig(*call)
		s.setConfigs = s.setConfigs[:len(s.setConfigs)-1]
		return
	case outermost && t.is(symbol, ","):
		call.argument, call.tokens, call.cast = call.argument+1, 0, false
		return
	case t.is(symbol, ":"), t.is(symbol, ".") && s.previous == catalogWord:
		call.cast = true
	case call.cast && t.kind == word:
		call.cast = false
	case call.argument == 0:
		call.name, call.parameter = "", 0
		if call.tokens == 0 && t.kind == literal && !t.inexact {
			call.name = string(t.text)
			call.custom = strings.Contains(call.name, ".")
		} else if call.tokens == 0 && t.kind == parameter {
			call.parameter, _ = strconv.Atoi(string(t.text)) // at most five digits
		}
	case call.argument == 2:
		call.local = call.tokens == 0 && (t.is(word, "true") || t.is(literal, "true") || t.is(literal, "t"))
		call.session = call.tokens == 0 && (t.is(word, "false") || t.is(literal, "false") || t.is(literal, "f"))
	}
	call.tokens++
}

func (s *Scanner) endSetConfig(call setConfig) {
	r := &s.result
	switch {
	case call.local && call.name == "":
		r.Effects |= SetsIdentity
		if !call.custom {
			r.Effects |= SetsPath | SetsDialect
		}
	case call.local:
		r.Effects |= effectsOfLocalSetting(pgtext.Fold(call.name))
	case s.setsAlone(call):
	case call.parameter > 0:
		r.Effects |= SetsCustom
		add(r, &r.SettingParameters, call.parameter)
	case call.name != "" && !strings.Contains(call.name, "%"):
		s.addSetting(call.name)
	default:
		r.Effects |= SetsBuiltin | SetsUnknown
	}
}

func (s *Scanner) addSetting(setting string) { s.result.AddSetting(setting) }

// AddSetting records that the named setting may change.
func (r *Result) AddSetting(setting string) {
	setting = pgtext.Fold(setting)
	effects := effectsOfSetting(setting)
	r.Effects |= effects
	if effects == SetsCustom {
		addOnce(r, &r.Settings, &r.indexes.settings, setting)
	}
}

// effectsOfLocalSetting returns those of a value that lasts until its transaction ends.
func effectsOfLocalSetting(setting string) Effects {
	if setting == "role" || setting == "session_authorization" || strings.Contains(setting, ".") {
		return effectsOfAnyChange(setting) | SetsIdentity
	}
	return effectsOfAnyChange(setting)
}

// effectsOfAnyChange returns those that do not depend on how long the value lasts.
func effectsOfAnyChange(setting string) Effects {
	return effectsOfSetting(setting) &^ (SetsBuiltin | SetsCustom)
}

func effectsOfSetting(setting string) Effects {
	switch setting {
	case "seed":
		return Taints
	case "temp_buffers":
		return SetsBuiltin | SetsTempBuffers
	case "search_path", "role", "session_authorization", "schema": // SET SCHEMA sets search_path
		return SetsBuiltin | SetsPath
	case "timezone", "datestyle", "intervalstyle", "standard_conforming_strings", "client_encoding", "array_nulls",
		"lc_monetary", "lc_numeric", "lc_time", "timezone_abbreviations", "transform_null_equals", "extra_float_digits",
		"bytea_output", "default_text_search_config", "xmlbinary", "xmloption", "xml": // SET XML OPTION sets xmloption
		return SetsBuiltin | SetsDialect
	}
	if strings.Contains(setting, ".") {
		return SetsCustom
	}
	return SetsBuiltin
}
