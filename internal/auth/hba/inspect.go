package hba

import "net/netip"

// Network is the rule's range as it was written, with any host bits. The zero value is every address.
func (r *Rule) Network() netip.Prefix { return r.network }
