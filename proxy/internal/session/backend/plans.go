package backend

import (
	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// plans is what is known of those that a backend keeps: of prepared statements, of functions and of foreign keys.
//
// A plan holds the literals of a function's body as its first caller's dialect has read them. It also holds the
// result of each IMMUTABLE function, which may depend on the caller's role or settings although it should not.
// The catalog knows whether there is such a function, but only after a moment. So under the strict isolation
// clients share plans only if they also have the same role and custom settings.
type plans struct {
	made bool
	// inherited is set if some are an earlier client's, which the present one may use only while it stays like that.
	inherited bool
	// dialect and identity are those under which they were made, unless that was under several.
	dialect, identity    settings.Set
	mixed, mixedIdentity bool
	// alterations is the catalog's count when they were last known to be current.
	alterations  uint64
	worthKeeping bool
}

func (p *plans) add(c *Client) {
	if !p.made {
		p.made, p.dialect, p.identity = true, c.Dialect, c.Traits.Identity
	}
	p.mixed = p.mixed || p.dialect != c.Dialect
	p.mixedIdentity = p.mixedIdentity || p.identity != c.Traits.Identity
}

func (p *plans) follow(found *sqlscan.Result) {
	p.mixed = p.mixed || found.Effects.Has(sqlscan.SetsDialect|sqlscan.ComputesSQL)
	p.mixedIdentity = p.mixedIdentity || changesIdentity(found)
}

const identityEffects = sqlscan.SetsIdentity | sqlscan.SetsCustom | sqlscan.SetsUnknown | sqlscan.SetsPath

// changesIdentity reports whether a text may change the role or a custom setting.
func changesIdentity(found *sqlscan.Result) bool {
	for _, statement := range found.Statements {
		sets := statement.Kind >= sqlscan.Set && statement.Kind <= sqlscan.SetDefault || statement.Kind == sqlscan.SetConfig
		if sets && settings.IsIdentity(statement.Name) {
			return true
		}
	}
	return found.Effects.Has(identityEffects)
}

// suit reports whether they may serve a client that has not made them.
func (p *plans) suit(c *Client) bool {
	switch {
	case !p.made:
		return true
	case p.mixed || p.dialect != c.Dialect || p.alterations != c.Alterations:
		return false
	case c.Catalog.PrivatePlans || c.Catalog.State != catalog.Complete:
		return false
	}
	return !c.Strict || !p.mixedIdentity && p.identity == c.Traits.Identity
}

// MustReplan reports whether a client that has changed since it got the backend is about to meet an earlier client's plans.
func (b *State) MustReplan(c *Client, found *sqlscan.Result) bool {
	if !b.plans.inherited || found != nil && !runsCode(found) {
		return false
	}
	after := b.plans
	after.add(c)
	if found != nil {
		after.follow(found)
	}
	return after.mixed || c.Strict && after.mixedIdentity
}

// DiscardedPlans follows DISCARD PLANS.
func (b *State) DiscardedPlans() {
	b.plans.discard()
	b.Cache.PlansDiscarded()
}

// discard leaves a change of settings in force that the transaction has already made.
func (p *plans) discard() {
	*p = plans{alterations: p.alterations, mixed: p.mixed, mixedIdentity: p.mixedIdentity}
}
