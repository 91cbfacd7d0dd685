// Package settings holds a client's settings as a value, finds the statements
// that put them on a backend, and follows a transaction that may change them.
//
// What a transaction did is learned in the cheapest way that is certain. A
// RESET whose command tag came, with no error or rollback in the transaction,
// needs no question. A SET needs a SHOW, since Postgres has its own way to
// write each value. Anything less certain is read back: custom settings by
// name, since pg_settings does not list them, and the others by a scan of it.
// After computed SQL, which rarely sets anything, a glance comes first.
package settings

import (
	"iter"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// MaxChanges bounds the settings that one transaction is followed through. A client may have twice as many.
const MaxChanges = 1000

// MaxBytes bounds the names and values that a client has.
const MaxBytes = 16 << 20

// Client is one client's settings. Names are in lower case, and values in the server's encoding.
type Client struct {
	user    string
	startup Set // what RESET returns to
	current Set
	// The reported parameters: at the login, when the last transaction had ended, and as the client has been told.
	greeted, settled, told Set

	// What was derived from those, and from which.
	dialect     Set
	dialectOf   Set
	dialectFrom [2]Set // the parameters that it was told, and the settings that matter among the rest
	traits      Traits
	traitsFrom  Set

	transaction
}

// transaction is what may have happened to the settings since they were last known.
type transaction struct {
	changes   []change
	resetsAll bool // RESET ALL came ahead of changes
	undone    bool // an error or a rollback may have taken back some of them
	mustScan  bool
	glance    *glance
}

type change struct {
	name, value string
	certainty   certainty
	key         string // under which the caller will remember the value of a SET
}

func (ch change) mayNeedGrant() bool {
	return ch.certainty != wasReset && ch.name != Role && !isCustom(ch.name) && !SelfContained(ch.name)
}

type certainty uint8

const (
	wasReset certainty = iota
	hasValue
	wasSet   // to a value that SHOW will tell
	maybeSet // only for custom settings
)

// Start gives a new client the settings of its start-up packet.
func (c *Client) Start(user string, startup Set) {
	c.user, c.startup, c.current = user, startup, startup
}

// Current returns the settings that the client's next transaction must have.
func (c *Client) Current() Set { return c.current }

// Startup returns those to which RESET returns.
func (c *Client) Startup() Set { return c.startup }

// Parameter returns a reported parameter as the client knows it.
func (c *Client) Parameter(name string) string { return c.told.Get(name) }

// Dialect returns the settings that decide what a statement's literals, and the constants made of them, mean.
func (c *Client) Dialect() Set {
	if c.dialectOf == c.current && c.dialectFrom[0] == c.told {
		return c.dialect
	}
	c.dialectOf = c.current
	unreported := c.current.only(func(name, _ string) bool { return slices.Contains(unreportedDialect, name) })
	before := c.dialectFrom
	c.dialectFrom = [2]Set{c.told, unreported}
	if unreported != before[1] || changesDialect(before[0], c.told) {
		c.dialect = c.told.only(func(name, _ string) bool { return slices.Contains(reportedDialect, name) })
		for name, value := range unreported.All() {
			c.dialect = c.dialect.With(name, value)
		}
	}
	return c.dialect
}

func changesDialect(from, to Set) bool {
	for name := range to.Changes(from) {
		if slices.Contains(reportedDialect, name) {
			return true
		}
	}
	return false
}

var (
	reportedDialect   = strings.Fields("client_encoding standard_conforming_strings DateStyle IntervalStyle TimeZone")
	unreportedDialect = strings.Fields(`array_nulls lc_monetary lc_numeric lc_time timezone_abbreviations transform_null_equals
		xmloption xmlbinary extra_float_digits bytea_output default_text_search_config`)
)

// Report records that the client is told of parameters, and yields those that are news to it.
func (c *Client) Report(parameters Set) iter.Seq2[string, string] {
	news := parameters.Changes(c.told)
	if c.told == (Set{}) {
		c.greeted, c.settled = parameters, parameters
	}
	c.told = parameters
	return news
}

// Knows reports whether the client has been told exactly these parameters.
func (c *Client) Knows(parameters Set) bool { return c.told == parameters }

// Restore returns what must follow a RESET for the setting to have the value of the start-up packet, which the backend never saw.
func (c *Client) Restore(name string, local bool) []string {
	if value, found := c.startup.Lookup(name); found {
		return []string{Statement(name, value, local)}
	}
	return nil
}

// RestoreAll is Restore for RESET ALL.
func (c *Client) RestoreAll() []string { return Difference(Set{}, c.startup.Without(Role)) }

// Changing reports whether the transaction may have changed a setting.
func (c *Client) Changing() bool { return c.seenToChange() || c.glance != nil }

func (c *Client) seenToChange() bool { return len(c.changes) > 0 || c.resetsAll || c.mustScan }

// MayChangeAny records that any setting of pg_settings may change.
func (c *Client) MayChangeAny() { c.mustScan = true }

// MayChange records that a custom setting may change. It is false if there are too many to follow.
func (c *Client) MayChange(name string) bool {
	return c.record(change{name: name, certainty: maybeSet})
}

// DidSet records a SET whose command tag has come. It is false if there are too many to follow.
// Shown gives the key back with the value.
func (c *Client) DidSet(name, key string) bool {
	return c.record(change{name: name, certainty: wasSet, key: key})
}

// DidSetTo is DidSet for a value that is known as SHOW would print it.
func (c *Client) DidSetTo(name, value string) bool {
	return c.record(change{name: name, value: value, certainty: hasValue})
}

// DidReset is DidSet for a RESET.
func (c *Client) DidReset(name string) bool { return c.record(change{name: name, certainty: wasReset}) }

// DidResetAll records a RESET ALL whose command tag has come.
func (c *Client) DidResetAll() {
	c.resetsAll = true
	for i := range c.changes {
		if ch := &c.changes[i]; ch.certainty != maybeSet && ch.name != Role {
			ch.certainty = wasReset
		}
	}
}

// ResetsAll reports whether a RESET ALL has certainly outlived the transaction.
func (c *Client) ResetsAll() bool { return c.resetsAll && !c.undone }

// DidDiscardAll records a DISCARD ALL, which commits at once.
func (c *Client) DidDiscardAll() {
	c.transaction, c.settled = transaction{}, c.greeted
	c.current = c.afterResetAll(c.current.Without(Role).Without(Authorization))
	if role, found := c.startup.Lookup(Role); found {
		c.current = c.current.With(Role, role)
	}
}

// MayUndo records an error or a rollback.
func (c *Client) MayUndo() { c.undone = true }

func (c *Client) find(name string) int {
	return slices.IndexFunc(c.changes, func(ch change) bool { return ch.name == name })
}

func (c *Client) record(ch change) bool {
	switch ch.name {
	case "transaction_isolation", "transaction_read_only", "transaction_deferrable", "seed":
		return true // these end with the transaction, or cannot be read
	case Authorization, "sort_mem", "vacuum_mem": // these change settings of other names
		c.mustScan = c.mustScan || ch.name != Authorization || ch.certainty != wasReset || c.find(Role) >= 0 || !c.CanReset(Authorization)
		return true
	}
	switch at := c.find(ch.name); {
	case at < 0 && len(c.changes) >= MaxChanges:
		return false
	case at < 0:
		c.changes = append(c.changes, ch)
	case c.changes[at].certainty != maybeSet: // which is recorded ahead of the reply, and so may come later
		c.changes[at] = ch
	}
	return true
}

func (c *Client) afterResetAll(from Set) Set {
	if from == c.startup {
		return from
	}
	values := c.startup.Without(Role).Values()
	for name, value := range from.All() {
		switch _, fromStartup := values[name]; {
		case isPrivilege(name):
			values[name] = value
		case isCustom(name) && !fromStartup:
			values[name] = afterReset
		}
	}
	return Of(values)
}

// outcome returns the settings after the changes whose result is known.
func (c *Client) outcome() Set {
	result := c.current
	if c.resetsAll {
		result = c.afterResetAll(result)
	}
	for _, ch := range c.changes {
		switch initial, fromStartup := c.startup.Lookup(ch.name); {
		case ch.certainty == hasValue && (ch.name != Role || ch.value != "none" || fromStartup):
			result = result.With(ch.name, ch.value)
		case ch.certainty > hasValue:
		case fromStartup:
			result = result.With(ch.name, initial)
		case isCustom(ch.name):
			result = result.With(ch.name, afterReset)
		default:
			result = result.Without(ch.name)
		}
	}
	return result
}

// Observe takes the parameters that the backend reports once the transaction has ended. It reports
// whether one has changed for no reason that is known, as after a reload or a promotion.
func (c *Client) Observe(parameters Set) (unexplained bool) {
	if parameters == c.settled && !c.Changing() {
		return false
	}
	for name := range parameters.Changes(c.settled) {
		if name = pgtext.Fold(name); name == "is_superuser" {
			name = Role
		}
		unexplained = unexplained || c.find(name) < 0 && (!c.resetsAll || !c.current.Has(name))
	}
	c.settled = parameters
	// What a role sets with borrowed rights, its own may be unable to set again. The scan finds out.
	borrows := len(c.changes) > 0 && parameters.Get("is_superuser") == "on" && (c.greeted.Get("is_superuser") == "off" || c.startup.Has(Role))
	borrows = borrows || c.greeted.Get("is_superuser") == "off" && (c.current.Has(Role) || c.find(Role) >= 0) && slices.ContainsFunc(c.changes, change.mayNeedGrant)
	// After a rollback or a reset, a custom name may be that of an extension's setting that was never set.
	uncertain := c.undone && c.seenToChange() || c.resetsAll && slices.ContainsFunc(c.changes, func(ch change) bool { return ch.certainty == maybeSet })
	unexplained = unexplained && !c.mustScan
	c.mustScan = c.mustScan || unexplained || borrows || uncertain
	return unexplained
}

// Commit ends a transaction of which nothing is left to ask.
func (c *Client) Commit() {
	if len(c.changes) > 0 || c.resetsAll {
		c.current = c.outcome()
	}
	c.transaction = transaction{}
}
