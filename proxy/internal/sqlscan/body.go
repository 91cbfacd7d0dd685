package sqlscan

import "strings"

// maxNesting reaches a string, run by EXECUTE, in a DO block that EXECUTE runs in a body.
const maxNesting = 4

// holdsCode reports whether a string at this place may be run: the body of a DO block or of a new function, or any string in a body.
func (s *Scanner) holdsCode() bool {
	return s.nesting < maxNesting && (s.verb == doVerb || s.nesting > 0 || s.definesFunction())
}

func (s *Scanner) definesFunction() bool {
	if s.verb != createVerb {
		return false
	}
	rest := tokens(s.head[1:])
	rest.skip("or", "replace")
	return rest.startsWith("function") || rest.startsWith("procedure")
}

func (s *Scanner) scanCode(t *token) {
	if len(t.text) >= maxBody {
		s.result.Effects |= AnyCode | SetsUnknown | ListensOpaquely | ComputesSQL
	}
	found := s.scanNested(t.text)
	switch {
	case s.definesFunction():
		// It may be called before its transaction ends, when no list has it yet. It may as well not be, so it pins nothing for good.
		body := Scanner{nesting: 1}
		body.absorb(found)
		effects := body.result.Effects & (SetsBuiltin | SetsCustom | SetsPath | SetsDialect | Pins | Locks | ListensOpaquely)
		found = &Result{Effects: effects, Settings: body.result.Settings, callees: body.result.callees}
	case s.verb == doVerb:
	case s.dynamicSQL, found.partialSetting:
		found.Effects &^= runsHidden // the EXECUTE that runs a string has told of it
	default:
		// Most strings in a body are messages or fragments such as 'SET ' of an
		// UPDATE. Effects that pin for good need better evidence than that.
		found.Effects &^= SetsUnknown | Taints | runsHidden
	}
	s.absorb(found)
}

func (s *Scanner) scanNested(code []byte) *Result {
	inner := Scanner{nesting: s.nesting + 1, mentions: s.mentions}
	inner.Reset(Dialect{BackslashQuotes: s.dialect.BackslashQuotes, Converted: s.dialect.Converted}, s.functions)
	inner.Write(code)
	return inner.End()
}

// Unwatched returns what r may do if its rows and command tags are not seen.
func (r *Result) Unwatched() *Result {
	var outer Scanner
	outer.absorb(r)
	return &outer.result
}

// absorb takes over what was found in code whose statements return no command tags.
func (s *Scanner) absorb(found *Result) {
	s.absorbEffects(found)
	s.absorbNames(found)
	s.absorbStatements(found.Statements)
}

// absorbCallee is absorb for a summary from Functions, which a text may use any number of times.
func (s *Scanner) absorbCallee(callee *Result) {
	s.absorbEffects(callee)
	if len(callee.Settings)+len(callee.Executes) > 0 {
		s.addCallee(callee)
	}
}

func (s *Scanner) addCallee(callee *Result) {
	r := &s.result
	if addOnce(r, &r.callees, &r.indexes.callees, callee) && s.nesting == 0 {
		s.absorbNames(callee)
	}
}

func (s *Scanner) absorbEffects(found *Result) {
	r := &s.result
	r.Effects |= found.Effects
	r.Waits = r.Waits || found.Waits
	r.HiddenCall = r.HiddenCall || found.Effects.Has(ReadsChannels)
	if len(found.SettingParameters) > 0 {
		r.Effects |= SetsUnknown
	}
}

func (s *Scanner) absorbNames(found *Result) {
	for _, setting := range found.Settings {
		s.addSetting(setting)
	}
	for _, executed := range found.Executes {
		s.result.addExecuted(executed)
	}
	for _, callee := range found.callees {
		s.addCallee(callee)
	}
}

func (s *Scanner) absorbStatements(statements []Statement) {
	r := &s.result
	for _, statement := range statements {
		switch statement.Kind {
		case Listen, Unlisten, UnlistenAll:
			r.Effects |= ListensOpaquely
		case Prepare, Deallocate, DeallocateAll:
			r.Effects |= Pins | Unpins | ReadsStatements
		case Lock, Unlock, UnlockAll:
			r.Effects |= soleEffects[statement.Kind]
		case Set, SetConfig:
			s.addSetting(statement.Name)
		case Reset, SetDefault, ResetAll:
			if r.Effects |= SetsBuiltin; statement.Exact && strings.Contains(statement.Name, ".") {
				s.addSetting(statement.Name)
			}
		}
	}
}
