package backend

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
)

// The statements that a guard prepares: those of clears, and these.
const (
	begin = len(clears) + iota
	commit
	preparable
)

// beginSQL names a level since a statement may take a snapshot, which the last client's defaults could make wait for other transactions.
const beginSQL = "BEGIN ISOLATION LEVEL READ COMMITTED"

var fixed = func() (steps [preparable]pipeline.Step) {
	for i, sql := range slices.Concat(clears[:], []string{beginSQL, "COMMIT"}) {
		steps[i] = pipeline.Step{Name: pgtext.Hidden + "guard" + strconv.Itoa(i), SQL: sql}
	}
	return steps
}()

// guard builds the statements that go before a client's message. All but DISCARD ALL
// are one transaction of their own, so that the client's ROLLBACK cannot undo them.
type guard struct {
	steps   []pipeline.Step
	inBlock bool
	exist   uint16 // bit n: fixed[n] is prepared on the backend
	// statements make the last change of settings, which is often the next too.
	change     [2]settings.Set
	statements []string
}

func (g *guard) begin() {
	clear(g.steps)
	g.steps, g.inBlock = g.steps[:0], false
	if cap(g.steps) > 64 {
		g.steps = nil
	}
}

// alone adds a statement that commits at once.
func (g *guard) alone(sql string) { g.steps = append(g.steps, pipeline.Step{SQL: sql}) }

// prepared adds one of the fixed statements.
func (g *guard) prepared(n int) {
	if !g.inBlock {
		g.inBlock = true
		g.prepared(begin)
	}
	step := fixed[n]
	if g.exist&(1<<n) != 0 {
		step.SQL = ""
	}
	g.exist |= 1 << n
	g.steps = append(g.steps, step)
}

// apply adds the statements that give the backend a client's settings.
// Unless a scrub is likely to follow, BEGIN and COMMIT are prepared for the next time.
func (g *guard) apply(from, to settings.Set, scrubLikely bool) {
	if change := [2]settings.Set{from, to}; change != g.change {
		g.change, g.statements = change, settings.Difference(from, to)
	}
	statements := g.statements
	switch {
	case len(statements) == 0 || g.inBlock:
	case !scrubLikely && len(g.steps) == 0:
		g.inBlock = true
		g.prepared(begin)
	default:
		g.inBlock = true
		g.control(begin, slices.ContainsFunc(statements, takesSnapshot))
	}
	for _, sql := range statements {
		g.alone(sql)
	}
}

// reseed keeps the last client from knowing what random() will return, which no DISCARD does.
func (g *guard) reseed() {
	if !g.inBlock {
		g.inBlock = true
		g.control(begin, true)
	}
	g.alone("SELECT pg_catalog.setseed(" + strconv.FormatFloat(rand.Float64(), 'f', -1, 64) + ")")
}

func takesSnapshot(sql string) bool { return strings.HasPrefix(sql, "SELECT") }

// control adds BEGIN or COMMIT. It prepares neither, since the next DISCARD ALL would waste that.
func (g *guard) control(n int, exact bool) {
	switch {
	case g.exist&(1<<n) != 0:
		g.prepared(n)
	case n == begin && !exact:
		g.alone("BEGIN")
	default:
		g.alone(fixed[n].SQL)
	}
}

func (g *guard) end() []pipeline.Step {
	switch {
	case !g.inBlock:
	case g.exist&(1<<begin) != 0:
		g.prepared(commit)
	default:
		g.control(commit, true)
	}
	return g.steps
}

// DropGuardStatements returns the names of those that guards have prepared, which the caller must close.
func (b *State) DropGuardStatements() (names []string) {
	for n, step := range fixed {
		if b.guard.exist&(1<<n) != 0 {
			names = append(names, step.Name)
		}
	}
	b.guard.exist = 0
	return names
}

// HasHiddenStatements reports whether any statement has a name of the proxy's.
func (b *State) HasHiddenStatements() bool { return b.guard.exist != 0 || b.Cache.HasHidden() }
