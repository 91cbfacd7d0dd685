package rig

import (
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// LossDeadline is the time within which a listener is promised to learn of a loss.
const LossDeadline = 15 * time.Second

// Scene is a test's own database on the shared server, and a client that bypasses every proxy.
type Scene struct {
	T        *testing.T
	Database string
	Direct   Client
}

// NewScene creates the database.
func NewScene(t *testing.T) Scene {
	t.Helper()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	return Scene{T: t, Database: database, Direct: Connect(t, server.Addr(), database)}
}

// ConnectTo logs in to the scene's database at that address.
func (s Scene) ConnectTo(addr string, parameters ...string) Client {
	s.T.Helper()
	return Connect(s.T, addr, s.Database, parameters...)
}
