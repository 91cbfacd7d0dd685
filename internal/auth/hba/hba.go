// Package hba reads rules in the format of pg_hba.conf, and finds the one that applies to a client.
//
// It knows the part of the format that PgBouncer does. Anything else is an error
// and never a skipped line, since that line may be the one that keeps a client out.
package hba

import (
	"net/netip"
	"slices"
)

// The methods that a rule can name.
const (
	Trust    = "trust"
	Reject   = "reject"
	SCRAM    = "scram-sha-256"
	MD5      = "md5"
	Password = "password"
	Cert     = "cert"
	Peer     = "peer"
)

// The values of the option clientcert.
const (
	VerifyCA   = "verify-ca"
	VerifyFull = "verify-full"
)

// Client is what the rules can ask about.
type Client struct {
	Address netip.Addr // the zero value on a Unix socket
	TLS     bool
	User    string
	// Databases are the names of what it connects to, of which a rule must match one.
	// Physical replication has none.
	Databases []string
}

// Rule is one line of the file.
type Rule struct {
	Line       int
	Method     string
	ClientCert string // "", VerifyCA or VerifyFull

	kind             string
	databases, users []token
	network          netip.Prefix // the zero value is every address
}

// Rules are in the order of the file.
type Rules []Rule

// Match returns the first rule that applies, or nil.
func (rules Rules) Match(client Client) *Rule {
	for i := range rules {
		if r := &rules[i]; r.matchesRoute(client) && r.matchesDatabase(client) && r.matchesUser(client.User) {
			return r
		}
	}
	return nil
}

func (r *Rule) matchesRoute(client Client) bool {
	switch {
	case r.kind == "local" || !client.Address.IsValid():
		return r.kind == "local" && !client.Address.IsValid()
	case r.kind == "hostssl" && !client.TLS, r.kind == "hostnossl" && client.TLS:
		return false
	}
	return !r.network.IsValid() || r.network.Contains(client.Address.Unmap().WithZone(""))
}

func (r *Rule) matchesDatabase(client Client) bool {
	return slices.ContainsFunc(r.databases, func(name token) bool {
		switch {
		case name.is("replication"):
			return len(client.Databases) == 0
		case name.is("all"):
			return len(client.Databases) > 0
		case name.is("sameuser"):
			return slices.Contains(client.Databases, client.User)
		}
		return slices.Contains(client.Databases, name.text)
	})
}

func (r *Rule) matchesUser(user string) bool {
	return slices.ContainsFunc(r.users, func(name token) bool { return name.is("all") || name.text == user })
}
