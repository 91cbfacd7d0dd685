// Package pgbouncer turns PgBouncer's configuration into ours.
//
// Each setting is taken out of the file by the step that understands it, and
// what remains is named with a reason, so that none disappears silently.
package pgbouncer

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
)

// Options are what Convert cannot learn from the file.
type Options struct {
	// Server is the HOST:PORT whose databases to take. Without it, each server becomes a cluster.
	Server string
	// Password looks a role up in a user file, and returns "" unless it has the plain text.
	Password func(userFile, role string) (string, error)
}

// Result is a configuration file.
type Result struct {
	TOML string
	// Warnings are those of its comments that the operator must act on, or would miss.
	Warnings []string
}

const willNotStart = "pgherald will not start until this is mended: "

type conversion struct {
	Options
	global    section // what no step has taken yet
	databases []*database
	clusters  []*cluster
	document
	faults []error
}

// Convert reads the pgbouncer.ini at path. It reports all bad values at once, each with its line.
func Convert(path string, options Options) (Result, error) {
	file := ini{sections: map[string]section{}}
	if err := file.read(path, 0); err != nil {
		return Result{}, err
	}
	c := &conversion{Options: options, global: file.sections["pgbouncer"]}
	for _, standard := range differingDefaults {
		if _, given := c.global.find(standard.key); !given {
			c.global = append(c.global, standard)
		}
	}
	if err := c.chooseDatabases(path, file.sections["databases"]); err != nil {
		return Result{}, err
	}
	c.groupDatabases()
	c.convertClusters()
	c.convertListen()
	c.convertClientTLS(c.convertAuth())
	if c.read(c.take("verbose"), readSwitch) == true {
		c.top.set("log_level", "debug")
	}
	c.top.set("console_alias", "pgbouncer")
	// It would let the owner of any database run code as the role of upstream, which is often a superuser here.
	c.top.set("job_scheduler", false)
	c.top.comment("job_scheduler", "to use jobs or pgherald.notify, remove this and set job_databases")
	c.copyKeys(&c.top, "", c.global, globalKeys)
	c.convertDatabases()
	for _, user := range file.sections["users"] {
		pairs, err := user.pairs()
		c.faults = append(c.faults, err)
		c.copyKeys(c.table("roles", user.key), user.key, pairs, userKeys)
	}
	for _, peer := range file.sections["peers"] {
		c.leaveOut(peer.key, setting{key: "peers", value: peer.value, at: peer.at})
	}
	if err := errors.Join(c.faults...); err != nil {
		return Result{}, err
	}
	return Result{TOML: c.render(), Warnings: c.warnings}, nil
}

func take(from *section, key string) setting {
	found, _ := from.find(key)
	*from = slices.DeleteFunc(*from, func(other setting) bool { return other.key == key })
	return found
}

// take removes a global setting. One that is absent has no value.
func (c *conversion) take(key string) setting {
	found := take(&c.global, key)
	if key != "auth_query" {
		c.refuseComment(found)
	}
	return found
}

func (c *conversion) refuseComment(s setting) (refused bool) {
	if refused = trailingComment.MatchString(s.value); refused {
		c.fail(s, errors.New("PgBouncer takes a comment after a value as part of the value; give it a line of its own"))
	}
	return refused
}

func (c *conversion) fail(s setting, err error) {
	err = fmt.Errorf("%s: %s: %w", s.at, s.key, err)
	// A global setting is read once for each cluster.
	if !slices.ContainsFunc(c.faults, func(other error) bool { return other != nil && other.Error() == err.Error() }) {
		c.faults = append(c.faults, err)
	}
}

// read returns nil for a setting that is absent, bad or left out.
func (c *conversion) read(s setting, read func(string) (any, error)) any {
	if s.at == "" && s.value == "" {
		return nil
	}
	value, err := read(s.value)
	if said, isRemark := errors.AsType[remark](err); isRemark {
		c.note(s, said)
	} else if err != nil {
		c.fail(s, err)
		return nil
	}
	return value
}

// copyKeys converts the settings that keys has, and names the others. Owner is their database or role.
func (c *conversion) copyKeys(into *table, owner string, settings section, keys map[string]copied) {
	for _, s := range settings {
		rule, known := keys[s.key]
		if !known {
			c.leaveOut(owner, s)
		} else if s = s.of(owner); !c.refuseComment(s) {
			into.set(rule.ours, c.read(s, rule.read))
			if s.at == "" {
				into.comment(rule.ours, "PgBouncer's default")
			}
		}
	}
}

func (s setting) of(owner string) setting {
	if owner != "" {
		s.key += " of " + owner
	}
	return s
}

func (c *conversion) leaveOut(owner string, s setting) {
	o, known := omissionOf(s.key)
	if !known {
		c.note(s.of(owner), remark{"left out: not known as a setting of PgBouncer in this place", true})
		return
	}
	c.note(s.of(owner), remark{"left out: " + o.reason, o.inert != nil && !slices.Contains(o.inert, strings.ToLower(s.value))})
}

// unused names a setting that has no effect in PgBouncer either.
func (c *conversion) unused(s setting, because string) {
	if s.value != "" {
		c.note(s, remark{text: "left out: PgBouncer does not use it " + because})
	}
}

func (c *conversion) convertListen() {
	port, addresses := c.take("listen_port"), c.take("listen_addr")
	number := fmt.Sprint(c.read(port, readCount))
	listen := []string{}
	hosts := splitList(addresses.value)
	if i := slices.IndexFunc(hosts, isEveryAddress); i >= 0 {
		hosts = hosts[i : i+1] // here it covers both IPv4 and IPv6, and a second socket would find the port taken
	}
	for _, host := range hosts {
		listen = append(listen, net.JoinHostPort(strings.Trim(host, "[]"), number))
		if strings.EqualFold(host, "localhost") {
			c.note(addresses, remark{fmt.Sprintf(`localhost is one address here; for clients that use IPv6, add "[::1]:%s" to listen`, number), true})
		}
	}
	c.top.set("listen", listen)
	switch dir := c.take("unix_socket_dir"); {
	case strings.HasPrefix(dir.value, "@"):
		c.note(dir, remark{"left out: there are no abstract sockets; name a directory", true})
	case dir.value != "":
		c.top.set("unix_socket_dir", dir.value)
		c.top.comment("unix_socket_dir", "under systemd, add it to ReadWritePaths")
		if len(listen) == 0 && number != "6432" {
			c.note(port, remark{"without an address in listen, the Unix socket has the port 6432", true})
		}
	}
}

func isEveryAddress(host string) bool {
	return host == "*" || net.ParseIP(strings.Trim(host, "[]")).IsUnspecified()
}

func (c *conversion) convertClientTLS(auth string) {
	given := c.take("client_tls_sslmode")
	mode := cmp.Or(strings.ToLower(given.value), "disable")
	if !slices.Contains(sslModes, mode) {
		c.fail(given, fmt.Errorf("%q is not one of %s", given.value, strings.Join(sslModes, ", ")))
	}
	for _, key := range []string{"client_tls_cert_file", "client_tls_key_file", "client_tls_ca_file"} {
		switch file := c.take(key); {
		case mode == "disable":
			c.unused(file, "while client_tls_sslmode is disable")
		case key == "client_tls_ca_file" && !strings.HasPrefix(mode, "verify-") && auth != "cert" && auth != "hba":
			c.unused(file, "unless it asks for certificates")
		default:
			c.top.set(key, c.read(file, readText))
		}
	}
	if mode == "require" || strings.HasPrefix(mode, "verify-") {
		c.top.set("client_tls_sslmode", mode)
	}
}

var sslModes = []string{"disable", "allow", "prefer", "require", "verify-ca", "verify-full"}
