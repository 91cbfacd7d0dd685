package hba

import (
	"net/netip"
	"slices"
)

// Network is the rule's range as it was written, with any host bits. The zero value is every address.
func (r *Rule) Network() netip.Prefix { return r.network }

// Names tells whether the rule lists this database.
func (r *Rule) Names(database string) bool {
	return slices.ContainsFunc(r.databases, func(name token) bool { return name.text == database })
}
