package pgbouncer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/auth/hba"
)

// defaultAuthQuery needs the same right as PgBouncer's has since 1.24.1, and admits the same roles.
const defaultAuthQuery = "SELECT rolname, rolpassword FROM pg_catalog.pg_authid " +
	"WHERE rolname = $1 AND rolcanlogin AND (rolvaliduntil IS NULL OR rolvaliduntil >= pg_catalog.now())"

var authModes = map[string]struct{ ours, difference string }{
	"scram-sha-256": {"scram", ""},
	"md5":           {"md5", ""},
	"cert":          {"cert", "a certificate admits its role, also one that is not in auth_file"},
	"hba":           {"hba", ""},
	"plain":         {"password", "Postgres checks the password, also of a role that is not in auth_file, and clients on other machines must use TLS"},
	"pam":           {"password", "Postgres checks the password, so put pam in its pg_hba.conf; clients on other machines must use TLS"},
	"ldap":          {"password", "Postgres checks the password, so put ldap in its pg_hba.conf; clients on other machines must use TLS"},
	"trust":         {"trust", "every role is believed, also one that is not in auth_file; to allow that beyond loopback, add allow_remote_trust = true"},
	"any":           {"trust", "clients must name a real role; to believe them beyond loopback, add allow_remote_trust = true"},
}

func (c *conversion) convertAuth() (mode string) {
	given := c.take("auth_type")
	chosen, known := authModes[strings.ToLower(given.value)]
	if !known {
		c.fail(given, fmt.Errorf("%q is not a method of PgBouncer", given.value))
	} else if chosen.difference != "" {
		c.note(given, remark{fmt.Sprintf("became %s: %s", chosen.ours, chosen.difference), true})
	}
	c.top.set("auth", chosen.ours)

	rules := c.take("auth_hba_file")
	switch {
	case chosen.ours != "hba":
		c.unused(rules, "unless auth_type is hba")
	case rules.value == "":
		c.fail(given, errors.New("hba needs auth_hba_file"))
	default:
		c.top.set("auth_hba_file", rules.value)
		if slices.ContainsFunc(c.clusters, func(cl *cluster) bool { return cl.authUser.value == "" || len(cl.authUser.lacking) > 0 }) {
			c.note(rules, remark{"a rule with trust, password, cert or peer admits every role that it names, " +
				"also one that is not in auth_file", true})
		}
		c.checkRules(rules)
	}
	for _, cl := range c.clusters {
		c.convertLookUp(cl, chosen.difference == "")
	}
	return chosen.ours
}

// convertLookUp decides whether roles that are not in auth_file can log in.
func (c *conversion) convertLookUp(cl *cluster, needsVerifiers bool) {
	authUser, given := cl.authUser, cl.authQuery
	authUser.setting = authUser.of(cl.name)
	query := cmp.Or(given.value, defaultAuthQuery)
	hasUserFile := c.global.value("auth_file") != ""
	closed := strings.Join(authUser.lacking, ", ")
	switch {
	case authUser.value == "":
		c.unused(given, "without auth_user")
		if !hasUserFile && needsVerifiers {
			c.note(authUser.setting, remark{"without this or auth_file PgBouncer knows no role, and pgherald looks every role up in Postgres", true})
		}
	case closed != "" && hasUserFile:
		c.note(authUser.setting, remark{fmt.Sprintf("only the roles in auth_file can log in now, since a look-up would also open %s. "+
			"Guard those with REVOKE CONNECT or a rule, then add: auth_query = %s", closed, quote(query)), true})
	default:
		cl.into.set("auth_query", query)
		if closed != "" {
			c.note(authUser.setting, remark{fmt.Sprintf("roles are now looked up for %s too; guard those with REVOKE CONNECT or a rule", closed), true})
		}
		if given.value == "" {
			c.note(authUser.setting, remark{"needs SELECT on pg_authid; before 1.24.1, PgBouncer read pg_shadow instead", true})
		}
	}
}

// checkRules names the lines that pgherald refuses, or applies to other clients than PgBouncer does.
func (c *conversion) checkRules(file setting) {
	rules, err := hba.Load(file.value)
	if err != nil {
		c.note(file, remark{willNotStart + err.Error(), true})
	}
	for _, rule := range rules {
		line := setting{key: rule.Method, at: fmt.Sprintf("%s:%d", file.value, rule.Line)}
		if network := rule.Network(); network.IsValid() && network != network.Masked() {
			c.note(line, remark{fmt.Sprintf("%s has host bits, so in PgBouncer it never matches. Here it matches all of %s: "+
				"remove the line unless you want that", network, network.Masked()), true})
		}
	}
}
