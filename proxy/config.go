package proxy

import (
	"crypto/tls"
	"net/netip"
	"time"

	"github.com/pgherald/pgherald/internal/poolconfig"
)

// Settings are what Server.Reload can change. A zero field takes its value from Defaults.
// Connections that exist keep their TLS state and their pool mode.
type Settings struct {
	// Pool applies to every (database, role) that no override names.
	Pool PoolSettings
	// Databases and Roles override the non-zero fields of Pool; a role's override wins.
	Databases, Roles map[string]PoolSettings

	// Aliases maps a name that clients give to the database in Postgres. An alias has its own pools and overrides.
	Aliases map[string]string
	// Readers has the names whose transactions go to standbys, and how stale those may be: 0 is not at all.
	Readers map[string]time.Duration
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

	// MaxBuffered bounds the bytes of queries and results that all clients together hold. Each cluster has an equal part.
	MaxBuffered int
	// MaxClients bounds the client connections of each cluster.
	MaxClients int
	// MaxChannels bounds the channels of one client.
	MaxChannels int
	// MaxStatements bounds the prepared statements of one client.
	MaxStatements int
	// StatementCache bounds the statements kept prepared on one backend.
	StatementCache int
	// CacheUnnamedStatements runs unnamed statements that repeat as prepared ones, which permits generic plans.
	CacheUnnamedStatements bool
	// LoginTimeout bounds the time from accept to the first ReadyForQuery.
	LoginTimeout time.Duration
	// WarnOnLoss keeps a client that lost notifications connected and sends it
	// a WARNING; by default it is closed with FATAL. A client chooses for
	// itself with the setting pgherald.on_loss.
	WarnOnLoss bool
}

// Defaults returns the values that zero fields take.
func Defaults() Settings {
	return Settings{
		Pool:           poolconfig.Defaults(),
		MaxBuffered:    128 << 20,
		MaxClients:     20_000,
		MaxChannels:    10_000,
		MaxStatements:  10_000,
		StatementCache: 500,
		LoginTimeout:   30 * time.Second,
	}
}

// PoolSettings govern the backends of one (database, role). Each field has the meaning and the default of a flag of pgherald serve.
type PoolSettings = poolconfig.Settings

// None stands in PoolSettings for a flag's 0: no limit, never, or no backends.
const None = poolconfig.None
