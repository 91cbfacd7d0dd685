package sqlscan

import "slices"

// maxExecuteDepth bounds a chain of prepared statements that execute each other, which may be a circle.
const maxExecuteDepth = 8

// Expand returns r with what its prepared statements do, as if their text stood
// in place of each EXECUTE: through the protocol any statement can be prepared,
// LISTEN and COMMIT included. For a name of no consequence, prepared returns nil.
func (r *Result) Expand(prepared func(name string) *Result) *Result {
	return r.expand(prepared, maxExecuteDepth)
}

func (r *Result) expand(prepared func(name string) *Result, depth int) *Result {
	var outer *Scanner
	for _, name := range slices.Compact(slices.Sorted(slices.Values(r.Executes))) {
		inner := prepared(name)
		if inner == nil || depth == 0 {
			continue
		}
		if outer == nil {
			outer = &Scanner{result: *r.Clone()}
		}
		// Only a lone EXECUTE leads further, so that the work cannot multiply.
		if len(inner.Executes) == 1 {
			inner = inner.expand(prepared, depth-1)
		}
		outer.absorbExecuted(name, inner)
	}
	if outer == nil {
		return r
	}
	expanded := &outer.result
	slices.SortFunc(expanded.Statements, func(a, b Statement) int { return a.Index - b.Index })
	return expanded
}

func (s *Scanner) absorbExecuted(name string, inner *Result) {
	r, untagged := &s.result, *inner
	if inner.Effects.Has(ListensOpaquely) {
		r.Transparent = 0
	}
	if len(inner.SettingParameters) > 0 {
		r.Effects |= SetsBuiltin
	}
	for _, run := range r.runs {
		if run.Name != name || len(inner.Statements) != 1 {
			continue
		}
		statement := inner.Statements[0]
		statement.Index = run.Index
		if statement.Kind != Prepare {
			statement.Start, statement.End = run.Start, run.End
		}
		if statement.Via == "" {
			statement.Via = name
		}
		r.Statements = append(r.Statements, statement)
		untagged.Statements = nil
	}
	s.absorb(&untagged)
}
