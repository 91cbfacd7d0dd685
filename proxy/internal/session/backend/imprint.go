package backend

import (
	"math"

	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// several stands for more than one client.
const several = math.MaxUint64

// imprint is what only the end of the process clears.
//
// PL/pgSQL compiles a function once, by the catalog, the search_path and some settings of that moment. Postgres
// plans the expressions of a domain or an index once, with the results of IMMUTABLE functions. And temp_buffers
// cannot be set once a temporary table has been used.
type imprint struct {
	client       uint64 // who has run code: 0, one client, or several
	typesVersion uint64 // the catalog's when the first did, or 0 if types may have come and gone since
	// These are the settings under which code has run.
	path, compiler, identity uniform
	pathChanged              bool // in this transaction
	usedTemp                 bool
	computed                 bool // code that nobody has seen has run, and may have opened a connection or set a global variable
	// revealed is set if its client has read its process id, and may signal that at any time.
	revealed bool
}

// uniform is a value that has been the same whenever it was seen, unless it is mixed.
type uniform struct {
	value       settings.Set
	seen, mixed bool
}

func (u *uniform) add(value settings.Set) {
	u.mixed = u.mixed || u.seen && u.value != value
	u.value, u.seen = value, true
}

func (u *uniform) is(value settings.Set) bool { return !u.mixed && u.value == value }

func (i *imprint) add(c *Client) {
	switch i.client {
	case 0:
		i.client, i.typesVersion = c.ID, c.Catalog.TypesVersion
	case c.ID:
	default:
		i.client = several
	}
	i.path.add(c.Traits.Path)
	i.path.mixed = i.path.mixed || i.pathChanged
	i.compiler.add(c.Traits.Compiler)
	i.identity.add(c.Traits.Identity)
}

func (i *imprint) follow(found *sqlscan.Result) {
	if found.Effects.Has(sqlscan.SetsPath) {
		i.pathChanged = true
		i.path.mixed = i.path.mixed || runsCode(found)
	}
	i.identity.mixed = i.identity.mixed || changesIdentity(found)
	i.computed = i.computed || found.Effects.Has(sqlscan.ComputesSQL)
	// A rollback removes the temporary schema, by which the read-back would tell.
	i.usedTemp = i.usedTemp || found.Effects.Has(sqlscan.Pins) && found.Effects.Has(sqlscan.Creates)
}

// Suits reports whether its imprint could not change what a client is about to run.
func (b *State) Suits(c *Client) bool {
	i, view := &b.imprint, c.Catalog
	switch {
	case i.revealed && b.client != c.ID, c.NeedsPrimary && b.login.Standby:
		return false
	case i.computed && b.client != c.ID && (view.HasDblink() || view.HasInterpreter && c.Strict):
		return false
	case i.usedTemp && (c.Stay == Session || c.Traits.TempBuffers || c.Effects.Has(sqlscan.SetsTempBuffers)):
		return false
	case i.client == 0 || c.Stay == Visit:
		return true
	case c.NeedsUnused:
		return false
	case c.Stay == Session && (view.DeclaresTypes || view.FoldsForGood): // whatever it sets, it cannot move
		return false
	case view.DeclaresTypes && i.typesVersion != view.TypesVersion:
		return false
	case i.client == c.ID: // as on Postgres, a client lives with its own
		return true
	case view.HasCode && !i.compiler.is(c.Traits.Compiler):
		return false
	case view.FoldsForGood && (!i.identity.is(c.Traits.Identity) || c.Effects.Has(identityEffects)):
		return false
	}
	return !view.PathMatters || i.path.is(c.Traits.Path) && !c.Effects.Has(sqlscan.SetsPath)
}

// DoubtTypes records DDL that is rolled back, after functions may have been compiled by it.
func (b *State) DoubtTypes() { b.imprint.typesVersion = 0 }

// UsedTemp records that it has a temporary schema.
func (b *State) UsedTemp() { b.imprint.usedTemp = true }

// Reveal records that its client has read its process id. It serves no other from then on.
func (b *State) Reveal() { b.imprint.revealed = true }

// Revealed reports that.
func (b *State) Revealed() bool { return b.imprint.revealed }
