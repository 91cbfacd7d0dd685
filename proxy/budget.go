package proxy

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"time"

	"github.com/pgherald/pgherald/internal/sockets"
)

const (
	// minServerConnections leaves pools a few backends beside the service connections.
	minServerConnections = 10
	// ownDescriptors is what the process needs besides its connections and event loops: the log, the ports, files that it reads,
	// and the few connections by which ports may exceed the limit of Descriptors.
	ownDescriptors = 24
)

// DefaultBudget is a process's share of the connections that Postgres takes. The rest is for psql, backups and migrations.
func DefaultBudget(slots int) int { return max(slots-max(3, slots/10), minServerConnections) }

func checkBudget(setting int) error {
	if setting != 0 && setting < minServerConnections {
		return fmt.Errorf("max_server_connections must be at least %d, since the service role needs some; 0 takes it from max_connections",
			minServerConnections)
	}
	return nil
}

// wantedBudget follows the setting, or else max_connections. It is 0 while neither is known.
func (c *cluster) wantedBudget(settings *Settings) int {
	setting, named := settings.MaxClusterConnections[c.Name]
	if !named {
		setting = settings.MaxServerConnections
	}
	if slots := c.Upstream.Health().Slots; setting == 0 && slots > 0 {
		return DefaultBudget(slots)
	}
	return setting
}

// applyBudget divides the descriptors between the two sides, so that clients cannot take those that their backends need.
func (s *Server) applyBudget() {
	limit, err := sockets.DescriptorLimit()
	if err != nil || limit > math.MaxInt32 {
		limit = math.MaxInt32
	}
	descriptors := max(int(limit)-ownDescriptors-runtime.GOMAXPROCS(0), minServerConnections*len(s.clusters)+1)
	most := max(descriptors/3/len(s.clusters), minServerConnections)
	s.steering.Lock()
	defer s.steering.Unlock()
	for _, c := range s.clusters {
		servers := min(cmp.Or(c.wantedBudget(s.settings.Load()), most), most)
		descriptors -= servers
		if last := c.budget.Swap(int64(servers)); last != int64(servers) {
			c.pools.SetBudget(servers - 1) // one follows the primary
		}
	}
	s.descriptors.SetLimit(descriptors)
}

// relieveShortages frees the catalog readers of databases that have no backend, without waiting for the next tick.
func (c *cluster) relieveShortages() {
	for {
		select {
		case <-c.pools.Shortage():
		case <-c.server.life.Done():
			return
		}
		for _, d := range c.allDatabases() {
			d.restIfUnused()
		}
		time.Sleep(10 * time.Millisecond) // the signals come with every query while a shortage lasts
	}
}

// Descriptors counts clients. The process's other ports must count their connections there too.
func (s *Server) Descriptors() *sockets.Descriptors { return s.descriptors }
