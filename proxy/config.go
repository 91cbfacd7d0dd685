package proxy

import (
	"crypto/tls"
	"time"
)

// Settings are what Server.Reload can change. A zero field takes its default.
// Connections that exist keep their TLS state and their pool mode.
type Settings struct {
	// Pool applies to every (database, role) that no override names.
	Pool PoolSettings
	// Databases and Roles override the non-zero fields of Pool; a role's override wins.
	Databases, Roles map[string]PoolSettings

	// TLS is offered to clients. Nil declines it.
	TLS *tls.Config
	// RequireTLS refuses TCP clients that do not use it.
	RequireTLS bool

	// MaxClients bounds client connections. Default 20,000.
	MaxClients int
	// MaxChannels bounds the channels of one client. Default 10,000.
	MaxChannels int
	// MaxStatements bounds the prepared statements of one client. Default 10,000.
	MaxStatements int
	// StatementCache bounds the statements kept prepared on one backend. Default 500.
	StatementCache int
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
	// Size bounds the pool's backends. Default 20.
	Size int
	// MaxDatabaseBackends bounds the backends of all pools of a database. Default: no bound. Ignored in Roles.
	MaxDatabaseBackends int
	// WaitTimeout is how long a client waits for a backend before it gets an error. Default 30 s.
	WaitTimeout time.Duration
	// IdleTimeout closes a backend that has been unused for so long. Default 5 min.
	IdleTimeout time.Duration
	// Lifetime closes a backend of this age when it is next idle. Default 1 h.
	Lifetime time.Duration
	// IdleInTransactionTimeout closes a client that is idle in a transaction for so long. Default: never.
	IdleInTransactionTimeout time.Duration
}
