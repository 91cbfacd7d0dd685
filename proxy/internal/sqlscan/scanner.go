package sqlscan

// Functions tells what calling a function of some name, or using a relation that calls it, does to the session.
type Functions map[string]*Result

// Use is a set of ways in which a name runs code.
type Use uint8

const (
	// Called is for a function, whose name a parenthesis follows.
	Called Use = 1 << iota
	// Written is for a table with a trigger or a default, named in a statement that writes.
	Written
	// Named is for a view.
	Named
)

// Scanner scans one query at a time. The zero value needs Reset.
type Scanner struct {
	lexer
	dialect   Dialect
	functions Functions
	nesting   int // 0 for a query, more inside a body and its strings
	result    Result
	mentions  map[string]bool // if not nil, it collects every name that is looked up in functions
	tokenized *[]Token        // if not nil, it takes the tokens, and nothing else looks at them

	statement
	calls
	sole    sole
	columns columns
	signal  signal
}

// statement is what is remembered of the statement being read.
type statement struct {
	tokens     int
	verb       verb
	start, end int
	parens     int
	atomic     int     // open BEGIN ATOMIC and CASE, in whose span a semicolon ends nothing
	head       []token // the first tokens, if the verb needs them
	headText   []byte
	relative   bool    // the opposite of Statement.Literal
	before     Effects // of the statements before this one
	waited     bool    // Result.Waits before this one
	begins     bool    // it is BEGIN or START TRANSACTION
}

const maxHead = 16

// Reset prepares for a new query, and ends the life of the last Result.
func (s *Scanner) Reset(dialect Dialect, functions Functions) {
	s.dialect, s.functions = dialect, functions
	s.state, s.offset, s.continues, s.trail = between, 0, false, false
	r := &s.result
	if !r.Plain() || cap(s.current.text) > maxLiteral {
		*r = Result{Statements: small(r.Statements)}
		s.current.text, s.tag = small(s.current.text), nil
	}
	r.Count, r.Transparent, r.Notifies, r.Incomplete, r.Begins = 0, 0, 0, false, false
	r.Waits, r.Shows, r.Configures, r.Writes = false, 0, 0, 0
	r.BeforeCreate.End = 0
	s.beginStatement()
}

// small empties list, and lets go of it if it has grown, so that an idle client holds little.
func small[T any](list []T) []T {
	if cap(list) > 8 {
		return nil
	}
	return list[:0]
}

// Found returns what the text so far is known to hold.
func (s *Scanner) Found() *Result { return &s.result }

// End finishes the text. The result is valid until Reset.
func (s *Scanner) End() *Result {
	s.endText()
	s.endStatement()
	return &s.result
}

func (s *Scanner) beginStatement() {
	s.tokens, s.verb, s.parens, s.atomic = 0, otherVerb, 0, 0
	s.head, s.headText = s.head[:0], s.headText[:0]
	s.resetCalls()
	s.sole, s.relative, s.begins = sole{}, false, false
	s.columns.place, s.signal.step = noQuery, noSignal
	s.before, s.waited = s.result.Effects, s.result.Waits
}

func (s *Scanner) endStatement() {
	if s.tokens > 0 {
		s.endCalls()
		s.endSole()
		s.endColumns()
		s.endSignal()
		s.classify()
		if r := &s.result; r.Waits && !r.Effects.Has(CreatesIfMissing) {
			r.BeforeCreate.Index, r.BeforeCreate.End = r.Count, s.end
		}
		if s.result.Count++; !s.result.Effects.Has(ListensOpaquely) {
			s.result.Transparent++
		}
	}
	s.beginStatement()
}

func (s *Scanner) accept(t *token) {
	if s.tokenized != nil {
		*s.tokenized = append(*s.tokenized, Token{kind: t.kind, Text: string(t.text), Inexact: t.inexact})
		return
	}
	if s.endsStatement(t) {
		s.endStatement()
		return
	}
	if s.tokens == 0 {
		s.start = t.start
		if t.kind == word {
			s.acceptVerb(t.text)
		}
	}
	s.tokens++
	s.end = t.end
	if s.verb != otherVerb {
		s.relative = s.relative || t.inexact && t.kind != number || t.is(word, "from") || t.is(word, "interval")
	}
	if s.verb != otherVerb && len(s.head) < maxHead {
		kept, from := *t, len(s.headText)
		s.headText = append(s.headText, t.text[:min(len(t.text), maxName)]...)
		kept.text = s.headText[from:]
		s.head = append(s.head, kept)
	}
	if t.kind == literal && s.holdsCode() {
		s.scanCode(t)
	}
	if s.columns.place > outsideList || s.columns.place == outsideList && s.parens == 0 && t.kind == word {
		s.watchColumns(t)
	}
	if s.signal.step != noSignal {
		s.watchSignal(t)
	}
	s.watch(t)
}

// acceptVerb sees the first word of a statement.
func (s *Scanner) acceptVerb(text []byte) {
	s.verb = verbOf(text)
	if s.nesting > 0 {
		return
	}
	switch r := &s.result; string(text) {
	case "select":
		s.columns, s.signal = columns{place: outsideList}, signal{step: beforeSelect}
	case "with":
		s.columns = columns{place: outsideList}
	case "begin", "start":
		r.Begins, s.begins = true, true
		r.Configures++
	case "set", "reset":
		r.Configures++
	case "show":
		r.Shows++
	}
}

func (s *Scanner) endsStatement(t *token) bool {
	switch {
	case t.kind == symbol:
		return t.text[0] == ';' && s.parens == 0 && s.atomic == 0
	case t.kind != word:
	case s.nesting > 0:
		// In PL/pgSQL a statement also starts behind these words.
		switch string(t.text) {
		case "begin", "then", "else", "loop":
			return s.parens == 0
		}
	case s.verb == createVerb && s.parens == 0:
		s.trackAtomic(t)
	}
	return false
}

func (s *Scanner) trackAtomic(t *token) {
	switch {
	case s.atomic == 0:
		if string(t.text) == "atomic" && s.previous == beginWord {
			s.atomic = 1
		}
	case s.previous == asWord || s.previous == dotSymbol || s.previous == fieldDot: // any word is a label here
	case string(t.text) == "case":
		s.atomic++
	case string(t.text) == "end":
		s.atomic--
	}
}

func (s *Scanner) literalLimit() int {
	switch {
	case s.holdsCode():
		return maxBody
	case len(s.setConfigs) > 0, s.verb == setVerb, s.signal.step == inTarget, s.tokenized != nil:
		return maxLiteral
	}
	return 0
}
