package catalog

import (
	"maps"
	"slices"
	"strings"
)

// body is what decides whether a source is pure.
type body struct {
	impure          bool     // by itself: it reads a table or the session, computes SQL, or is not read
	computedDefault bool     // an argument's default is no constant, which makes its callers impure
	calls           []string // the names that may be those of functions
	operators       string   // all symbols, with a space where other tokens stand between them
}

// impureWords read a table, a cursor, the session or the clock without a call, or run SQL that is not shown.
var impureWords = wordSet(`execute do insert update delete merge table copy fetch move open show explain diagnostics
	user current_user current_role session_user system_user current_schema
	current_date current_time current_timestamp localtime localtimestamp`)

// pathTypes are read and printed by search_path.
var pathTypes = wordSet(`regclass regcollation regoper regoperator regproc regprocedure regtype`)

// clockStrings are dates that depend on when they are read.
var clockStrings = wordSet(`now today tomorrow yesterday`)

// takesFrom are the functions among whose arguments FROM starts no list of tables.
var takesFrom = wordSet(`extract overlay substring trim`)

// level is the state within one pair of parentheses.
type level struct {
	arguments bool // of a function in takesFrom
	inFrom    bool
	inWith    bool
	recursive bool
	pending   string   // the query of a WITH that is being defined
	queries   []string // those that are
}

type bodyReader struct {
	body
	tokens    cursor
	levels    []level
	queries   map[string]int // how many levels define each
	wantTable bool           // an item of a FROM list starts at the next token
}

func readBody(tokens cursor) body {
	r := bodyReader{tokens: tokens, levels: []level{{}}, queries: map[string]int{}}
	calls := map[string]bool{}
	var operators strings.Builder
	for i := 0; i < len(tokens) && !r.impure; i++ {
		t, qualified := tokens[i], tokens.at(i-1).Keyword() == "."
		switch {
		case t.IsName():
			r.impure = t.Inexact || pathTypes[t.Text] || !qualified && impureWords[t.Keyword()]
			if qualified || tokens.at(i+1).Keyword() == "(" { // x.f can be f(x)
				calls[t.Text] = true
			}
		case t.IsString():
			r.impure = clockStrings[strings.ToLower(strings.TrimSpace(t.Text))]
		case t.IsSymbol():
			operators.WriteString(t.Text)
			if !tokens.at(i + 1).IsSymbol() {
				operators.WriteByte(' ')
			}
		}
		if !qualified || !t.IsName() {
			r.followTables(i)
		}
	}
	if r.impure {
		return body{impure: true}
	}
	return body{calls: slices.Collect(maps.Keys(calls)), operators: operators.String()}
}

// followTables finds the items of FROM lists that are neither a call, nor a subquery, nor defined by WITH.
func (r *bodyReader) followTables(i int) {
	l, wantTable := &r.levels[len(r.levels)-1], r.wantTable
	previous := r.tokens.at(i - 1).Keyword()
	r.wantTable = false
	switch word := r.tokens[i].Keyword(); word {
	case "(", "[":
		r.levels = append(r.levels, level{arguments: takesFrom[previous], inFrom: wantTable})
		r.wantTable = wantTable
	case ")", "]", ";":
		r.endLevel(word != ";")
	case "from":
		before := r.tokens.at(i - 2).Keyword()
		compares := previous == "distinct" && (before == "is" || before == "not")
		if !l.arguments && !compares {
			l.inFrom, r.wantTable = true, true
		}
	case "join":
		r.wantTable = true
	case "lateral", "only":
		r.wantTable = wantTable
	case "with":
		if next := r.tokens.at(i + 1).Keyword(); next != "time" && next != "ordinality" {
			l.inFrom, l.inWith, l.recursive = false, true, next == "recursive"
			r.beginQuery(l, i+1)
		}
	case ",":
		r.wantTable = l.inFrom
		if l.inWith {
			r.beginQuery(l, i+1)
		}
	case "select", "where", "group", "having", "window", "order", "limit", "into", "union", "intersect", "except":
		r.definePending(l)
		l.inFrom, l.inWith = false, false
	default:
		if wantTable && word == "values" && r.tokens.at(i+1).Keyword() == "(" {
			l.inFrom = false
		} else if wantTable && r.isTable(i) {
			r.impure = true
		}
	}
}

func (r *bodyReader) isTable(i int) bool {
	last := i
	for r.tokens.at(last+1).Keyword() == "." {
		last += 2
	}
	return r.tokens.at(last+1).Keyword() != "(" && (last > i || r.queries[r.tokens[i].Text] == 0)
}

// beginQuery notes the name of a query of a WITH. Within the query itself it means a table, unless the WITH is recursive.
func (r *bodyReader) beginQuery(l *level, i int) {
	r.definePending(l)
	if r.tokens.at(i).Keyword() == "recursive" {
		i++
	}
	l.pending = r.tokens.at(i).Text
	if l.recursive {
		r.definePending(l)
	}
}

func (r *bodyReader) definePending(l *level) {
	if l.pending != "" {
		r.queries[l.pending]++
		l.queries, l.pending = append(l.queries, l.pending), ""
	}
}

func (r *bodyReader) endLevel(closed bool) {
	last := len(r.levels) - 1
	for _, name := range r.levels[last].queries {
		r.queries[name]--
	}
	r.levels[last] = level{}
	if closed && last > 0 {
		r.levels = r.levels[:last]
	}
}
