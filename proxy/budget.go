package proxy

import (
	"math"
	"runtime"
	"time"

	"github.com/pgherald/pgherald/internal/sockets"
)

const (
	// minServerConnections leaves pools a few backends beside the service connections.
	minServerConnections = 10
	// ownDescriptors is what the process needs besides its connections and event loops: the log, the ports, files that it reads.
	ownDescriptors = 16
)

// DefaultBudget is a process's share of the connections that Postgres takes. The rest is for psql, backups and migrations.
func DefaultBudget(slots int) int { return max(slots-max(3, slots/10), minServerConnections) }

// budget is how many connections the process may have.
type budget struct {
	servers  int // to Postgres
	accepted int // from clients, as far as descriptors go
}

// shareOut divides the descriptors between the two sides, so that clients cannot take those that their backends need.
func shareOut(setting, slots, descriptors int) budget {
	servers := setting
	if servers == 0 && slots > 0 {
		servers = DefaultBudget(slots)
	}
	descriptors = max(descriptors-ownDescriptors-runtime.GOMAXPROCS(0), minServerConnections+1)
	if most := max(descriptors/3, minServerConnections); servers == 0 || servers > most {
		servers = most
	}
	return budget{servers: servers, accepted: descriptors - servers}
}

// applyBudget follows the setting, max_connections and the limit on open files.
func (s *Server) applyBudget() {
	descriptors, err := sockets.DescriptorLimit()
	if err != nil || descriptors > math.MaxInt32 {
		descriptors = math.MaxInt32
	}
	s.steering.Lock()
	defer s.steering.Unlock()
	next := shareOut(s.settings.Load().MaxServerConnections, s.options.Upstream.Health().Slots, int(descriptors))
	if last := s.budget.Swap(&next); last == nil || *last != next {
		s.pools.SetBudget(next.servers - 1) // one follows the primary
	}
}

// relieveShortages frees the catalog readers of databases that have no backend, without waiting for the next tick.
func (s *Server) relieveShortages() {
	for {
		select {
		case <-s.pools.Shortage():
		case <-s.life.Done():
			return
		}
		for _, d := range s.allDatabases() {
			d.restIfUnused()
		}
		time.Sleep(10 * time.Millisecond) // the signals come with every query while a shortage lasts
	}
}

// awaitDescriptor leaves new connections in the kernel's queue while there is no descriptor for them.
func (s *Server) awaitDescriptor() {
	for s.accepting.Err() == nil {
		s.mu.Lock()
		accepted := s.accepted
		s.mu.Unlock()
		if accepted < s.budget.Load().accepted {
			return
		}
		if last := s.descriptorsWarned.Load(); time.Since(time.Unix(last, 0)) > time.Minute && s.descriptorsWarned.CompareAndSwap(last, time.Now().Unix()) {
			s.log.Warn("new connections wait for a descriptor; raise the limit with ulimit -n or LimitNOFILE", "connections", accepted)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
