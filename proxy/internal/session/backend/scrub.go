package backend

import (
	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
)

// DiscardAll rids a backend of every kind of Residue, and of its cached statements. It commits at once.
const DiscardAll = "DISCARD ALL"

// DiscardPlans rids it of the plans of prepared statements, functions and foreign keys.
const DiscardPlans = "DISCARD PLANS"

// DiscardSequences rids it of what currval and lastval return.
const DiscardSequences = "DISCARD SEQUENCES"

// Residue is a set of things that a statement can clear.
type Residue uint16

// The kinds of residue, in the order in which they are cleared.
const (
	Role Residue = 1 << iota
	Settings
	Cursors
	Channels
	Temp
	Sequences
	Locks
	Plans
	// statements are those that computed SQL has prepared. They cannot be told from the cache's, so they are only looked for.
	statements

	// Everything is what a scrub clears.
	Everything = Role | Settings | Cursors | Channels | Temp | Sequences | Locks
)

// clears has the statement for each kind of residue. The last fails if it finds something, and the backend is then closed.
var clears = [...]string{
	"SET SESSION AUTHORIZATION DEFAULT", "RESET ALL", "CLOSE ALL", "UNLISTEN *", "DISCARD TEMP", DiscardSequences,
	"SELECT pg_catalog.pg_advisory_unlock_all()", DiscardPlans,
	"SELECT pg_catalog.int4in(pg_catalog.textout(pg_catalog.textcat('left by another client: ', name)))" +
		" FROM pg_catalog.pg_prepared_statement() WHERE from_sql",
}

// residue is what has run on a backend since it was last scrubbed.
type residue struct {
	ran    bool
	unread bool // some of it was code that nobody has read
	// catalogVersion is the oldest by which any of it was scanned, or 0 if the catalog was unsure.
	catalogVersion uint64
	// sequences is set if currval or lastval may return something, and foreignSequences if that may be an earlier client's.
	sequences, foreignSequences bool
}

func (r *residue) add(view *catalog.View) {
	if !r.ran || view.Edition < r.catalogVersion {
		r.catalogVersion = view.Edition
	}
	r.ran, r.sequences = true, true
}

// known reports whether the effects of all that has run were seen.
func (r *residue) known(view *catalog.View) bool {
	return !r.unread && view.State == catalog.Complete && view.Edition == r.catalogVersion && !view.Untraceable
}

// unwanted returns what must be cleared for a client, who may have been its last user. A client's own resets count whatever the isolation.
func (r *residue) unwanted(c *Client, returning, own bool) (unwanted Residue) {
	switch {
	case !r.ran:
	case !r.known(c.Catalog):
		unwanted = Everything | statements
	case c.Strict:
		unwanted = Everything
	}
	if returning {
		unwanted = 0
	}
	if own && r.ran {
		unwanted |= c.Cleared
	}
	if r.sequences && (!returning || c.Cleared&Sequences != 0) {
		r.foreignSequences = true
	}
	if r.foreignSequences && c.ReadsSequences {
		unwanted |= Sequences
	}
	return unwanted
}

// scrub has the guard clear what is unwanted. DISCARD ALL is the cheapest way, unless the backend has statements or plans to lose.
func (b *State) scrub(unwanted Residue, c *Client) {
	if unwanted == 0 {
		return
	}
	losesPlans := unwanted&Plans == 0 && (b.plans.worthKeeping || c.Catalog.HasCode)
	if unwanted&Everything == Everything && b.Cache.Shared() == 0 && !losesPlans && !b.MayDefer() {
		b.guard.alone(DiscardAll)
		b.DiscardedAll()
		return
	}
	for i := range clears {
		if unwanted&(1<<i) != 0 {
			b.guard.prepared(i)
		}
	}
	b.cleared(unwanted)
}

// MayDefer reports whether DISCARD ALL could wait for other transactions: it takes a snapshot, by the last client's defaults.
func (b *State) MayDefer() bool { return b.parameters.Get("default_transaction_read_only") == "on" }

func (b *State) cleared(what Residue) {
	switch {
	case what&Role != 0:
		b.settings = settings.Set{}
	case what&Settings != 0:
		b.settings = b.settings.Privileges()
	}
	if what&Everything == Everything {
		b.residue = residue{}
	}
	if what&Sequences != 0 {
		b.DiscardedSequences()
	}
	if what&Plans != 0 {
		b.DiscardedPlans()
	}
}

// DiscardedAll follows DISCARD ALL, whoever has sent it.
func (b *State) DiscardedAll() {
	b.DeallocatedAll()
	b.cleared(Everything | Plans)
}

// DeallocatedAll follows DEALLOCATE ALL.
func (b *State) DeallocatedAll() {
	b.Cache.Clear()
	b.guard.exist = 0
}

// DiscardedSequences follows DISCARD SEQUENCES.
func (b *State) DiscardedSequences() { b.residue.sequences, b.residue.foreignSequences = false, false }

// HasForeignSequences reports whether currval or lastval could return an earlier client's value.
func (b *State) HasForeignSequences() bool { return b.residue.foreignSequences }
