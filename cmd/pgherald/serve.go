package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// serveCommand holds the settings of a server. docs/configuration.md lists each, and a test compares the two.
type serveCommand struct {
	Upstream      string        `group:"Connections" reload:"" required:"" secret:"" placeholder:"DSN" help:"The Postgres server and the service role, as a URL or key=value pairs. With several hosts the primary is followed."`
	Listen        []string      `group:"Connections" default:"127.0.0.1:6432" placeholder:"ADDR" help:"Where clients connect (${default}). Port 0 picks a free one."`
	UnixSocketDir string        `group:"Connections" placeholder:"DIR" help:"Also listen on a Unix socket in this directory."`
	SoReuseport   bool          `group:"Connections" help:"Share the ports with another process, so that it can take over."`
	DrainTimeout  time.Duration `group:"Connections" reload:"" default:"1m" min:"0" help:"How long clients may go on after SIGTERM. 0 is no limit."`

	UpstreamPasswordCommand string `group:"Connections" reload:"" secret:"" placeholder:"COMMAND" help:"A shell command that prints the service role's password, such as a short-lived token."`

	MaxServerConnections   int  `group:"Connections" reload:"" default:"0" min:"0" help:"The most connections to Postgres, service ones included. 0 takes it from max_connections."`
	ApplicationNameAddHost bool `group:"Connections" reload:"" help:"Append the client's address to its application_name."`
	JobScheduler           bool `group:"Connections" default:"true" negatable:"" help:"Run the job queue's scheduler in the databases that have its schema."`

	Auth                  string        `group:"Security" reload:"" default:"scram" enum:"scram,md5,password,cert,trust,hba" help:"How clients log in: ${enum}."`
	AuthHBAFile           string        `group:"Security" reload:"" placeholder:"FILE" help:"The rules of --auth hba, in the format of pg_hba.conf."`
	AuthFile              string        `group:"Security" reload:"" placeholder:"FILE" help:"Roles and their passwords, in the format of PgBouncer's userlist.txt."`
	AuthQuery             string        `group:"Security" reload:"" placeholder:"SQL" help:"A query for the name and the verifier of the role $1, in place of reading pg_authid."`
	LoginCacheTTL         time.Duration `group:"Security" reload:"" default:"0" min:"0" help:"How long frequent logins may trust a look-up of their role. 0 asks each time."`
	AllowRemoteTrust      bool          `group:"Security" reload:"" help:"Allow --auth trust on an address other than loopback."`
	AdminUsers            []string      `group:"Security" reload:"" placeholder:"ROLE" help:"Who may use the admin console. By default, the service role."`
	StatsUsers            []string      `group:"Security" reload:"" placeholder:"ROLE" help:"Who may use SHOW in the admin console."`
	JobDatabases          []string      `group:"Security" placeholder:"NAME" help:"The databases whose job schema the service role runs, whoever owns it; * is all. By default, those where that gives nobody more rights."`
	ProxyProtocolNetworks []string      `group:"Security" reload:"" placeholder:"CIDR" help:"The load balancers, which must send a PROXY header. No other address is believed one."`
	ClientTLSCertFile     string        `group:"Security" reload:"" placeholder:"FILE" help:"The certificate chain offered to clients, in PEM."`
	ClientTLSKeyFile      string        `group:"Security" reload:"" placeholder:"FILE" help:"Its private key."`
	ClientTLSCAFile       string        `group:"Security" reload:"" name:"client-tls-ca-file" placeholder:"FILE" help:"The authorities that vouch for clients' certificates, in PEM."`
	ClientTLSSslmode      string        `group:"Security" reload:"" default:"allow" enum:"allow,require,verify-ca,verify-full" help:"Whether TCP clients must use TLS, or have a certificate too: ${enum}."`

	PoolMode               string        `group:"Pools" reload:"" default:"transaction" enum:"transaction,session" help:"How long a client keeps a backend: ${enum}."`
	Isolation              string        `group:"Pools" reload:"" default:"strict" enum:"strict,standard" help:"Whether a backend is scrubbed whenever it changes client, or only after code that may be harmful: ${enum}."`
	PoolSize               int           `group:"Pools" reload:"" default:"20" min:"1" help:"The most backends of one database and role."`
	MinPoolSize            int           `group:"Pools" reload:"" default:"0" min:"0" help:"The backends kept open in a pool that has clients."`
	ReservePoolSize        int           `group:"Pools" reload:"" default:"0" min:"0" help:"The backends that a pool may add when a client has waited for --reserve-pool-timeout."`
	ReservePoolTimeout     time.Duration `group:"Pools" reload:"" default:"5s" min:"0" help:"How long a client waits before the reserve is used. 0 is never."`
	MaxUserConnections     int           `group:"Pools" reload:"" default:"0" min:"0" help:"The most pooled backends of one role. 0 is no limit."`
	MaxDBConnections       int           `group:"Pools" reload:"" default:"0" min:"0" help:"The most pooled backends of one database. 0 is no limit."`
	QueryWaitTimeout       time.Duration `group:"Pools" reload:"" default:"30s" min:"0" help:"How long a client waits for a backend. 0 is no limit."`
	ServerIdleTimeout      time.Duration `group:"Pools" reload:"" default:"5m" min:"0" help:"Close a backend that was unused for so long. 0 is never."`
	ServerLifetime         time.Duration `group:"Pools" reload:"" default:"1h" min:"0" help:"Close a backend of this age when it is next idle. 0 is never."`
	IdleTransactionTimeout time.Duration `group:"Pools" reload:"" default:"0" min:"0" help:"Close a client that is idle in a transaction for so long. 0 is never."`
	MaxPreparedStatements  int           `group:"Pools" reload:"" default:"500" min:"1" help:"The most statements kept prepared on one backend."`
	CacheUnnamedStatements bool          `group:"Pools" reload:"" help:"Run unnamed statements that repeat as prepared ones, which permits generic plans."`

	MaxClients               int           `group:"Limits" reload:"" default:"20000" min:"1" help:"The most client connections."`
	MaxUserClientConnections int           `group:"Limits" reload:"" default:"0" min:"0" help:"The most client connections of one role. 0 is no limit."`
	MaxDBClientConnections   int           `group:"Limits" reload:"" default:"0" min:"0" help:"The most client connections to one database. 0 is no limit."`
	MaxTotalBuffer           config.Bytes  `group:"Limits" reload:"" default:"128MiB" min:"1MiB" help:"The most queries and results buffered for all clients, beyond which they are slowed."`
	ClientLoginTimeout       time.Duration `group:"Limits" reload:"" default:"30s" min:"0" help:"How long a login may take. 0 is no limit."`
	MaxClientChannels        int           `group:"Limits" reload:"" default:"10000" min:"1" help:"The most channels that one client listens on."`
	MaxClientStatements      int           `group:"Limits" reload:"" default:"10000" min:"1" help:"The most prepared statements of one client."`
	MaxClientLag             config.Bytes  `group:"Limits" reload:"" default:"8MiB" min:"16KiB" help:"The most notifications queued for one client."`
	MaxTotalLag              config.Bytes  `group:"Limits" reload:"" default:"256MiB" min:"16KiB" help:"The most notifications queued for all clients."`
	OnLoss                   string        `group:"Limits" reload:"" default:"close" enum:"close,warn" help:"What happens to a client that has lost notifications: ${enum}."`

	HTTPListen   string `group:"Monitoring" placeholder:"ADDR" help:"Serve the web console, /metrics, /healthz and /readyz here."`
	HTTPPassword string `group:"Monitoring" reload:"" secret:"" placeholder:"TEXT" help:"The password of the web console and /metrics. Without one they are served on loopback only."`
	HTTPAdmin    bool   `group:"Monitoring" reload:"" help:"Let the web console show jobs' contents and change jobs and queues. Needs --http-password."`

	ConsoleAlias      string `group:"Monitoring" reload:"" placeholder:"NAME" help:"A second name for the admin console, such as pgbouncer."`
	LogConnections    bool   `group:"Monitoring" reload:"" help:"Log each login."`
	LogDisconnections bool   `group:"Monitoring" reload:"" help:"Log the end of each connection, not only of those that fail."`

	hubFlags
	eventsFlags

	Databases map[string]databaseOverride `kong:"-" toml:"databases" reload:""`
	Roles     map[string]roleOverride     `kong:"-" toml:"roles" reload:""`
	Relays    []outbox.Config             `kong:"-" toml:"relay"`
}

// poolOverride has pointers, because 0 is a value that overrides.
type poolOverride struct {
	PoolMode               *string        `toml:"pool_mode" enum:"transaction,session"`
	Isolation              *string        `toml:"isolation" enum:"strict,standard"`
	PoolSize               *int           `toml:"pool_size" min:"1"`
	MinPoolSize            *int           `toml:"min_pool_size" min:"0"`
	ReservePoolSize        *int           `toml:"reserve_pool_size" min:"0"`
	QueryWaitTimeout       *time.Duration `toml:"query_wait_timeout" min:"0"`
	ServerIdleTimeout      *time.Duration `toml:"server_idle_timeout" min:"0"`
	ServerLifetime         *time.Duration `toml:"server_lifetime" min:"0"`
	IdleTransactionTimeout *time.Duration `toml:"idle_transaction_timeout" min:"0"`
}

type databaseOverride struct {
	poolOverride
	MaxDBConnections       *int   `toml:"max_db_connections" min:"0"`
	MaxDBClientConnections *int   `toml:"max_db_client_connections" min:"0"`
	DBName                 string `toml:"dbname"`
}

type roleOverride struct {
	poolOverride
	MaxUserConnections       *int `toml:"max_user_connections" min:"0"`
	MaxUserClientConnections *int `toml:"max_user_client_connections" min:"0"`
}

func (c *serveCommand) Run(ctx context.Context, log *slog.Logger, invoked *invocation) error {
	s, err := newServer(invoked, log, nil)
	if err != nil {
		return err
	}
	return s.run(ctx)
}

// serverSettings gives a command that embeds serveCommand's flags to the server.
func (c *serveCommand) serverSettings() *serveCommand { return c }

func (i *invocation) serverSettings() *serveCommand {
	return i.parsed.Selected().Target.Addr().Interface().(interface{ serverSettings() *serveCommand }).serverSettings()
}
