package proxy

import (
	"fmt"

	"github.com/pgherald/pgherald/wire"
)

// seats counts the clients of each role and of each database, as they name it. The server's lock guards it.
type seats struct{ ofRole, ofDatabase map[string]int }

// seat counts a client that has authenticated, unless its role or its database has too many.
func (s *Server) seat(who *identity, limits PoolSettings) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case limits.MaxRoleClients > 0 && s.seats.ofRole[who.user] >= limits.MaxRoleClients:
		return errNoSeat("role", who.user, "max_user_client_connections", limits.MaxRoleClients)
	case limits.MaxDatabaseClients > 0 && s.seats.ofDatabase[who.alias] >= limits.MaxDatabaseClients:
		return errNoSeat("database", who.alias, "max_db_client_connections", limits.MaxDatabaseClients)
	}
	s.seats.ofRole[who.user]++
	s.seats.ofDatabase[who.alias]++
	who.seated = true
	return nil
}

func errNoSeat(kind, name, setting string, limit int) error {
	err := wire.Errorf("53300", `too many connections for %s "%s"`, kind, name)
	err.Detail = fmt.Sprintf("In pgherald, %s is %d.", setting, limit)
	return err
}

func (s *seats) leave(who *identity) {
	if who.seated {
		countDown(s.ofRole, who.user)
		countDown(s.ofDatabase, who.alias)
	}
}

func countDown(counts map[string]int, name string) {
	counts[name]--
	if counts[name] == 0 {
		delete(counts, name)
	}
}
