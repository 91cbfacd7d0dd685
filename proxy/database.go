package proxy

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/proxy/internal/catalog"
)

// database is what the pools of one database have in common.
type database struct {
	server   *Server
	cluster  *cluster
	name     string
	counters counters
	catalog  *catalog.Reader

	mu    sync.Mutex            // may be taken under a client's lock, which the server's may not
	pools map[poolKey]*rolePool // changed with both locks held
}

// poolKey has the name that clients give the database.
type poolKey struct {
	alias, user string
	reads       bool // from standbys
}

type counters struct {
	transactions, queries, received, sent atomic.Uint64
	answered, settingsApplied, readBacks  atomic.Uint64
	standbyReads, primaryReads            atomic.Uint64
}

func (d *database) allPools() []*rolePool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.pools))
}

// restIfUnused closes the catalog reader's connection if the database has no backend.
func (d *database) restIfUnused() {
	if !slices.ContainsFunc(d.allPools(), func(p *rolePool) bool { return len(p.Conns()) > 0 }) {
		d.catalog.Rest()
	}
}

// join returns the pool of a client that has authenticated, which must leave it again.
func (c *cluster) join(who *identity, proof auth.Identity) *rolePool {
	s := c.server
	name, key := who.database, poolKey{who.alias, who.user, who.reads}
	s.mu.Lock()
	d := c.databases[name]
	first := d == nil
	if first {
		d = &database{server: s, cluster: c, name: name, pools: map[poolKey]*rolePool{}}
		d.catalog = c.newCatalog(name)
		c.databases[name] = d
	}
	p := d.pools[key]
	if p == nil {
		p = &rolePool{database: d, poolKey: key}
		p.identity.Store(&proof)
		p.reading.staleness.Store(int64(s.settings.Load().Readers[key.alias]))
		p.admission.add(proof.ConfigStamp) // all its backends will be newer
		p.shared.Strict.Store(s.settings.Load().of(key.alias, key.user).Isolation == strictIsolation)
		p.Pool = c.pools.Add(key.alias, key.user, p, s.settings.Load().of(key.alias, key.user), s.isPaused(key.alias))
		d.mu.Lock()
		d.pools[key] = p
		d.mu.Unlock()
	}
	p.Join()
	s.mu.Unlock()
	p.noteLogin(proof)
	if first {
		s.applyBudget() // max_connections may have become known since the last tick
	}
	if first && c.DatabaseUsed != nil {
		c.DatabaseUsed(name)
	}
	return p
}

// tend closes backends that are too old, and forgets pools and databases that nothing uses.
func (s *Server) tend() {
	s.applyBudget()
	for _, c := range s.clusters {
		c.pools.Tend()
	}
	s.evict()
	s.followStandbys()
	for _, p := range s.poolsOf("") {
		p.lopBranches()
	}
	for _, c := range s.clusters {
		c.forgetUnused()
	}
}

func (c *cluster) forgetUnused() {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	for name, d := range c.databases {
		d.mu.Lock()
		maps.DeleteFunc(d.pools, func(_ poolKey, p *rolePool) bool { return p.RemoveIfUnused() })
		d.mu.Unlock()
		d.restIfUnused()
		if len(d.pools) == 0 {
			delete(c.databases, name)
		}
	}
}

// poolsOf lists the pools of a database, as clients name it, or of all if it is empty.
func (s *Server) poolsOf(database string) (pools []*rolePool) {
	for _, c := range s.clusters {
		pools = append(pools, c.allPools()...)
	}
	return slices.DeleteFunc(pools, func(p *rolePool) bool { return database != "" && p.alias != database })
}

// retireUnusedPools closes the backends of the pools that have no client.
func (c *cluster) retireUnusedPools() {
	for _, p := range c.allPools() {
		if p.Stats().Clients == 0 {
			p.Retire()
			p.database.catalog.Rest()
		}
	}
}
