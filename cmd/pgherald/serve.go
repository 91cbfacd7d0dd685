package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/internal/poolconfig"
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

	Pool poolconfig.Settings `embed:""`

	MaxPreparedStatements  int  `group:"Pools" reload:"" default:"${max_prepared_statements}" min:"1" help:"The most statements kept prepared on one backend."`
	CacheUnnamedStatements bool `group:"Pools" reload:"" help:"Run unnamed statements that repeat as prepared ones, which permits generic plans."`

	MaxClients          int           `group:"Limits" reload:"" default:"${max_clients}" min:"1" help:"The most client connections, for each cluster."`
	MaxTotalBuffer      config.Bytes  `group:"Limits" reload:"" default:"${max_total_buffer}" min:"1MiB" help:"The most queries and results buffered for all clients, beyond which they are slowed."`
	ClientLoginTimeout  time.Duration `group:"Limits" reload:"" default:"${client_login_timeout}" min:"0" help:"How long a login may take. 0 is no limit."`
	MaxClientChannels   int           `group:"Limits" reload:"" default:"${max_client_channels}" min:"1" help:"The most channels that one client listens on."`
	MaxClientStatements int           `group:"Limits" reload:"" default:"${max_client_statements}" min:"1" help:"The most prepared statements of one client."`
	MaxClientLag        config.Bytes  `group:"Limits" reload:"" default:"8MiB" min:"16KiB" help:"The most notifications queued for one client."`
	MaxTotalLag         config.Bytes  `group:"Limits" reload:"" default:"256MiB" min:"16KiB" help:"The most notifications queued for all clients."`
	OnLoss              string        `group:"Limits" reload:"" default:"close" enum:"close,warn" help:"What happens to a client that has lost notifications: ${enum}."`

	HTTPListen   string `group:"Monitoring" placeholder:"ADDR" help:"Serve the web console, /metrics, /healthz and /readyz here."`
	HTTPPassword string `group:"Monitoring" reload:"" secret:"" placeholder:"TEXT" help:"The password of the web console and /metrics. They need one, except on loopback under --auth trust."`
	HTTPAdmin    bool   `group:"Monitoring" reload:"" help:"Let the web console show jobs' contents and change jobs and queues. Needs --http-password."`

	ConsoleAlias      string `group:"Monitoring" reload:"" placeholder:"NAME" help:"A second name for the admin console, such as pgbouncer."`
	LogConnections    bool   `group:"Monitoring" reload:"" help:"Log each login."`
	LogDisconnections bool   `group:"Monitoring" reload:"" help:"Log the end of each connection, not only of those that fail."`

	hubFlags
	eventsFlags

	Databases map[string]databaseOverride `kong:"-" toml:"databases" reload:""`
	Roles     map[string]roleOverride     `kong:"-" toml:"roles" reload:""`
	Clusters  clusterTables               `kong:"-" toml:"clusters"`
	Relays    []relaySection              `kong:"-" toml:"relay"`
}

type databaseOverride struct {
	Pool         poolconfig.Settings `overrides:"databases"`
	DBName       string              `toml:"dbname"`
	Cluster      string              `toml:"cluster"`
	Target       *string             `toml:"target" enum:"primary,standby"`
	MaxStaleness *time.Duration      `toml:"max_staleness" min:"0"`
}

type roleOverride struct {
	Pool poolconfig.Settings `overrides:"roles"`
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
