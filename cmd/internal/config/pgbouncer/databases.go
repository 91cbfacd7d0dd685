package pgbouncer

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
)

// fallback is the entry of [databases] for every name that has none.
const fallback = "*"

// database is a line of [databases].
type database struct {
	setting
	host, port string
	pairs      section // what no step has taken yet
	cluster    *cluster
}

func (d *database) isFallback() bool { return d.key == fallback }

func (d *database) realName() string { return cmp.Or(d.pairs.value("dbname"), d.key) }

func (d *database) server() string { return serverName(d.host, d.port) }

// serverName is the same for the ways to spell one server.
func serverName(host, port string) string {
	if strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	} else if !strings.HasPrefix(host, "/") {
		host = strings.ToLower(host)
	}
	return net.JoinHostPort(host, port)
}

func (c *conversion) chooseDatabases(path string, lines section) error {
	names := map[string][]string{} // by server
	if host, port, err := net.SplitHostPort(c.Server); err == nil {
		c.Server = serverName(host, port)
	}
	for _, line := range lines {
		d := &database{setting: line}
		var err error
		if d.pairs, err = line.pairs(); err != nil {
			return err
		}
		d.host = cmp.Or(take(&d.pairs, "host").value, c.global.value("unix_socket_dir"), "/tmp")
		d.port = fmt.Sprint(cmp.Or(c.read(take(&d.pairs, "port").of(d.key), readPositive), 5432))
		names[d.server()] = append(names[d.server()], d.key)
		if c.Server == "" || c.Server == d.server() {
			c.databases = append(c.databases, d)
		} else {
			c.note(line, remark{text: "left out: it is on " + d.server()})
		}
	}
	var choices string
	for _, server := range slices.Sorted(maps.Keys(names)) {
		choices += fmt.Sprintf("\n  --server %s   for %s", server, strings.Join(names[server], ", "))
	}
	switch {
	case len(names) == 0:
		return fmt.Errorf("%s names no server: its section [databases] is empty", path)
	case len(c.databases) == 0:
		return fmt.Errorf("%s has no database on %s; choose from:%s", path, c.Server, choices)
	}
	return nil
}

func (c *conversion) convertDatabases() {
	// The fallback's settings become global, so the databases that are listed must keep the values from before.
	var ofFallback, ofListed table
	if i := slices.IndexFunc(c.databases, (*database).isFallback); i < 0 {
		c.note(setting{key: "[databases]"}, remark{`PgBouncer serves only those listed, and pgherald all of the server's; keep clients out of others with REVOKE CONNECT, or auth = "hba"`, true})
	} else {
		d := c.databases[i]
		if name := take(&d.pairs, "dbname"); name.value != "" {
			c.note(name.of(fallback), remark{"left out: each alias needs a table [databases.NAME] of its own", true})
		}
		c.copyKeys(&ofFallback, fallback, d.pairs, databaseKeys)
		c.databases = slices.Delete(c.databases, i, i+1)
	}
	for _, e := range ofFallback.entries {
		if before := cmp.Or(c.top.get(e.key), sharedDefaults[e.key]); before != e.value {
			ofListed.set(e.key, before)
		}
		c.top.set(e.key, e.value)
	}
	for _, d := range c.databases {
		into := c.table("databases", d.key)
		if d.cluster.name != "" {
			into.set("cluster", d.cluster.name)
		}
		if name := d.realName(); name != d.key {
			into.set("dbname", name)
		}
		take(&d.pairs, "dbname")
		into.entries = append(into.entries, ofListed.entries...)
		c.copyKeys(into, d.key, d.pairs, databaseKeys)
	}
}
