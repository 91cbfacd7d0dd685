// Package report holds the figures that a running proxy gives to the admin
// console, the metrics and the web console.
package report

import "time"

// Proxy is the state of the pools at one moment.
type Proxy struct {
	Clients, LoggingIn int // Clients includes LoggingIn
	Draining           bool
	Paused             bool // for any database
	// MaxServerConnections bounds Backends and ServiceConnections together.
	Backends, ServiceConnections, MaxServerConnections int

	Pools       []Pool
	Databases   []Database
	Names       []Name
	Users       []User
	Disconnects map[string]uint64 // since start, by reason: a small fixed set
}

// Name is a database as clients name it: one that has a pool or settings of its own.
type Name struct {
	Name, Database               string // Database is the name in Postgres
	Mode                         string
	Size, MinSize, ReserveSize   int
	MaxServers, Servers, Clients int
	Paused, Disabled             bool
}

// User is a role that has a pool or settings of its own.
type User struct {
	Name                         string
	Mode                         string // empty, like Size, unless it is overridden
	Size                         int
	MaxServers, Servers, Clients int
}

// Pool is one (database, role). Its database is named as clients name it.
type Pool struct {
	Database, User string
	Mode           string // transaction or session
	Isolation      string // standard, strict, or unsure: strict for as long as the catalog cannot be trusted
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
	Answered              uint64 // statements that have needed no backend
	SettingsApplied       uint64 // how often a backend had other settings than its client
	ReadBacks             uint64
	Received, Sent        uint64 // bytes from and to clients
	TransactionTime       time.Duration
	WaitTime              time.Duration
	Waits, Durations      Histogram // of which those two are the sums
	// Where the transactions of clients that read from standbys have run.
	StandbyReads, PrimaryReads uint64
}

// Reads counts the transactions that were meant for a standby.
func (d Database) Reads() uint64 { return d.StandbyReads + d.PrimaryReads }

// FallbackShare is the part of them that has run on the primary.
func (d Database) FallbackShare() float64 {
	return float64(d.PrimaryReads) / float64(max(d.Reads(), 1))
}

// Client is one client connection.
type Client struct {
	Cluster           string // empty if there is no other
	ID                uint32
	ProcessID         uint32
	Database, User    string
	ApplicationName   string
	Addr, LocalAddr   string
	TLS               string        // the version, or empty
	State             string        // idle, active or waiting
	IdleInTransaction bool          // if so, State is mostly active
	InState           time.Duration // how long it has been idle, waiting, running or idle in a transaction; 0 if unpooled
	ConnectTime       time.Time
	Wait              time.Duration
	ServerProcessID   uint32 // 0 without a backend
	Pinned            string // why it keeps its backend, or empty
	Replication       bool
	Channels          int
	Lag               int // bytes of notifications that it has yet to be sent
	Statements        int
	Queries, Notifies uint64 // that it has sent
}

// Server is one pooled backend.
type Server struct {
	Cluster         string // empty if there is no other
	Host            string // the Address of a Host of that cluster
	ProcessID       uint32
	Database, User  string
	Addr, LocalAddr string
	TLS             string
	State           string // idle or active
	ConnectTime     time.Time
	ClientProcessID uint32 // 0 while idle
	Statements      int
}
