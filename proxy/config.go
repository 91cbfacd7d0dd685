package proxy

import (
	"crypto/tls"
	"net/netip"
	"time"
)

// Settings are what Server.Reload can change. A zero field takes its default.
// Connections that exist keep their TLS state and their pool mode.
type Settings struct {
	// Pool applies to every (database, role) that no override names.
	Pool PoolSettings
	// Databases and Roles override the non-zero fields of Pool; a role's override wins.
	Databases, Roles map[string]PoolSettings

	// Aliases maps a name that clients give to the database in Postgres. An alias has its own pools and overrides.
	Aliases map[string]string
	// ConsoleAlias is a second name for the admin console.
	ConsoleAlias string
	// MaxServerConnections bounds all connections to a cluster, the service role's
	// included. It is at least 10. Default: what max_connections allows, less a tenth.
	MaxServerConnections int
	// ClusterOf maps a name that clients give to the name of its cluster. Default: the first cluster.
	ClusterOf map[string]string
	// MaxClusterConnections replaces MaxServerConnections for the clusters that it names.
	MaxClusterConnections map[string]int

	// LogConnections logs each login, and LogDisconnections also the ordinary ends of connections.
	LogConnections, LogDisconnections bool
	// ApplicationNameAddHost appends the client's address to the application_name that it starts with.
	ApplicationNameAddHost bool

	// TLS is offered to clients. Nil declines it.
	TLS *tls.Config
	// RequireTLS refuses TCP clients that do not use it.
	RequireTLS bool

	// ProxyNetworks must start each connection with a PROXY header, whose address then counts. No other is believed.
	ProxyNetworks []netip.Prefix

	// MaxBuffered bounds the bytes of queries and results that all clients together hold. Default 128 MiB.
	MaxBuffered int
	// MaxClients bounds client connections. Default 20,000.
	MaxClients int
	// MaxChannels bounds the channels of one client. Default 10,000.
	MaxChannels int
	// MaxStatements bounds the prepared statements of one client. Default 10,000.
	MaxStatements int
	// StatementCache bounds the statements kept prepared on one backend. Default 500.
	StatementCache int
	// CacheUnnamedStatements runs unnamed statements that repeat as prepared ones, which permits generic plans.
	CacheUnnamedStatements bool
	// LoginTimeout bounds the time from accept to the first ReadyForQuery. Default 30 s.
	LoginTimeout time.Duration
	// WarnOnLoss keeps a client that lost notifications connected and sends it
	// a WARNING; by default it is closed with FATAL. A client chooses for
	// itself with the setting pgherald.on_loss.
	WarnOnLoss bool
}

// PoolSettings govern the backends of one (database, role).
type PoolSettings struct {
	// Mode is "transaction" (the default) or "session".
	Mode string
	// Isolation is "strict" (the default), which scrubs a backend each time that it changes client, or "standard".
	Isolation string
	// Size bounds the pool's backends. Default 20.
	Size int
	// MinSize is how many backends stay open while the pool has clients. Default: none, for which an override says -1.
	MinSize int
	// ReserveSize is added to Size while a client has waited for ReserveTimeout. Default: none, for which an override says -1.
	ReserveSize int
	// ReserveTimeout defaults to 5 s.
	ReserveTimeout time.Duration
	// MaxRoleBackends bounds the backends of all pools of a role. Default: no bound. Ignored in Databases.
	MaxRoleBackends int
	// MaxDatabaseBackends bounds the backends of all pools of a database. Default: no bound. Ignored in Roles.
	MaxDatabaseBackends int
	// MaxRoleClients and MaxDatabaseClients are like those two, for clients.
	MaxRoleClients, MaxDatabaseClients int
	// WaitTimeout is how long a client waits for a backend before it gets an error. Default 30 s.
	WaitTimeout time.Duration
	// IdleTimeout closes a backend that has been unused for so long. Default 5 min.
	IdleTimeout time.Duration
	// Lifetime closes a backend of this age when it is next idle. Default 1 h.
	Lifetime time.Duration
	// IdleInTransactionTimeout closes a client that is idle in a transaction for so long. Default: never.
	IdleInTransactionTimeout time.Duration
}
