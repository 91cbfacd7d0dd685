package sqlscan

import "slices"

// maxExecuteDepth bounds a chain of prepared statements that execute each other, which may be a circle.
const maxExecuteDepth = 8

// Expand returns r with what its prepared statements do, as if their text stood
// in place of each EXECUTE: through the protocol any statement can be prepared,
// LISTEN and COMMIT included. For a name of no consequence, prepared returns nil.
func (r *Result) Expand(prepared func(name string) *Result) *Result {
	var e *expansion
	for _, name := range r.Executes {
		if e == nil && prepared(name) == nil {
			continue
		}
		if e == nil {
			e = newExpansion(r, prepared)
		}
		e.follow(name)
	}
	if e == nil {
		return r
	}
	expanded := &e.outer.result
	slices.SortFunc(expanded.Statements, func(a, b Statement) int { return a.Index - b.Index })
	return expanded
}

// expansion takes over each prepared statement's findings once, however many ways lead to it.
type expansion struct {
	outer    Scanner
	prepared func(name string) *Result
	runs     map[string][]Statement
	absorbed map[string]bool // the prepared statements whose effects and names outer has
	untagged map[string]bool // those whose statements it has as effects
}

func newExpansion(r *Result, prepared func(name string) *Result) *expansion {
	e := &expansion{prepared: prepared, runs: map[string][]Statement{}, absorbed: map[string]bool{}, untagged: map[string]bool{}}
	e.outer.result = *r.Clone()
	for _, run := range r.runs {
		e.runs[run.Name] = append(e.runs[run.Name], run)
	}
	return e
}

// follow goes down the chain that starts at name. Only a lone EXECUTE leads further, so that the work cannot multiply.
func (e *expansion) follow(name string) {
	runs := e.runs[name]
	for range maxExecuteDepth {
		inner := e.prepared(name)
		if inner == nil {
			return
		}
		e.absorb(name, inner)
		switch {
		case len(runs) > 0 && len(inner.Statements) == 1:
			e.place(inner.Statements[0], name, runs)
			runs = nil
		case !e.untagged[name]:
			e.untagged[name] = true
			e.outer.absorbStatements(inner.Statements)
		}
		if len(inner.Executes) != 1 {
			return
		}
		if len(inner.runs) != 1 {
			runs = nil
		}
		name = inner.Executes[0]
	}
}

func (e *expansion) absorb(name string, inner *Result) {
	if e.absorbed[name] {
		return
	}
	e.absorbed[name] = true
	if inner.Effects.Has(ListensOpaquely) {
		e.outer.result.Transparent = 0
	}
	if len(inner.SettingParameters) > 0 {
		e.outer.result.Effects |= SetsBuiltin
	}
	e.outer.absorbEffects(inner)
	e.outer.absorbNames(inner)
}

// place puts a prepared statement in the place of each EXECUTE that runs it.
func (e *expansion) place(statement Statement, name string, runs []Statement) {
	if statement.Kind == CancelBackend || statement.Kind == TerminateBackend {
		return // its parameter is an argument of EXECUTE, which is not read
	}
	if statement.Via == "" {
		statement.Via = name
	}
	for _, run := range runs {
		statement.Index, statement.AfterBegin = run.Index, run.AfterBegin
		if statement.Kind != Prepare {
			statement.Start, statement.End = run.Start, run.End
		}
		e.outer.result.Statements = append(e.outer.result.Statements, statement)
	}
}
