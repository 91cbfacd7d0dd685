package proxy

import (
	"fmt"

	"github.com/pgherald/pgherald/wire"
)

// seats counts a cluster's clients of each role and of each database, as they name it. The server's lock guards it.
type seats struct{ ofRole, ofDatabase map[string]int }

// seat counts a client that has authenticated, unless its role or its database has too many.
func (s *Server) seat(who *identity, limits PoolSettings) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case limits.MaxRoleClients > 0 && who.cluster.seats.ofRole[who.user] >= limits.MaxRoleClients:
		return errNoSeat("role", who.user, "max_user_client_connections", limits.MaxRoleClients)
	case limits.MaxDatabaseClients > 0 && who.cluster.seats.ofDatabase[who.alias] >= limits.MaxDatabaseClients:
		return errNoSeat("database", who.alias, "max_db_client_connections", limits.MaxDatabaseClients)
	}
	who.cluster.seats.ofRole[who.user]++
	who.cluster.seats.ofDatabase[who.alias]++
	who.seated = true
	return nil
}

func errNoSeat(kind, name, setting string, limit int) error {
	err := wire.Errorf("53300", `too many connections for %s "%s"`, kind, name)
	err.Detail = fmt.Sprintf("In pgherald, %s is %d.", setting, limit)
	return err
}

func (i *identity) leaveSeat() {
	if i.seated {
		countDown(i.cluster.seats.ofRole, i.user)
		countDown(i.cluster.seats.ofDatabase, i.alias)
	}
}

func countDown(counts map[string]int, name string) {
	counts[name]--
	if counts[name] == 0 {
		delete(counts, name)
	}
}

func (s *seats) taken() (clients int) {
	for _, count := range s.ofRole {
		clients += count
	}
	return clients
}
