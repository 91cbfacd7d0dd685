// Package report holds the figures that a running proxy gives to the admin
// console, the metrics and the web console.
package report

import "time"

// Proxy is the state of the pools at one moment.
type Proxy struct {
	Clients     int
	Draining    bool
	Pools       []Pool
	Databases   []Database
	Disconnects map[string]uint64 // since start, by reason: a small fixed set
}

// Pool is one (database, role).
type Pool struct {
	Database, User string
	Mode           string // transaction or session
	Size           int
	Paused         bool

	ClientsActive  int // connected and not waiting
	ClientsWaiting int
	ServersActive  int
	ServersIdle    int
	ServersLogin   int // being opened
	MaxWait        time.Duration
}

// Database holds the counters of one database's pools. They last until all of its pools have vanished.
type Database struct {
	Name                  string
	Transactions, Queries uint64
	Assignments           uint64 // how often a backend was given to a client
	Received, Sent        uint64 // bytes from and to clients
	TransactionTime       time.Duration
	WaitTime              time.Duration
}

// Client is one client connection.
type Client struct {
	ProcessID       uint32
	Database, User  string
	ApplicationName string
	Addr, LocalAddr string
	TLS             string // the version, or empty
	State           string // idle, active or waiting
	ConnectTime     time.Time
	Wait            time.Duration
	ServerProcessID uint32 // 0 without a backend
	Pinned          string // why it keeps its backend, or empty
	Replication     bool
	Channels        int
	Lag             int // bytes of notifications that it has yet to be sent
	Statements      int
}

// Server is one pooled backend.
type Server struct {
	ProcessID       uint32
	Database, User  string
	Addr, LocalAddr string
	TLS             string
	State           string // idle or active
	ConnectTime     time.Time
	ClientProcessID uint32 // 0 while idle
	Statements      int
}
