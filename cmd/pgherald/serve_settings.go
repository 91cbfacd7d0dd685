package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy"
)

// To users 0 means no limit, and to the proxy it means the default; these stand in.
const (
	forever   = 100 * 365 * 24 * time.Hour
	unlimited = math.MaxInt32
)

func (c *serveCommand) proxySettings() (proxy.Settings, error) {
	settings := proxy.Settings{
		Pool: proxy.PoolSettings{
			Mode: c.PoolMode, Isolation: c.Isolation, Size: c.PoolSize, MaxDatabaseBackends: c.MaxDBConnections, MaxRoleBackends: c.MaxUserConnections,
			MaxRoleClients: c.MaxUserClientConnections, MaxDatabaseClients: c.MaxDBClientConnections,
			MinSize: c.MinPoolSize, ReserveSize: c.ReservePoolSize,
			ReserveTimeout:           limit(&c.ReservePoolTimeout, forever),
			WaitTimeout:              limit(&c.QueryWaitTimeout, forever),
			IdleTimeout:              limit(&c.ServerIdleTimeout, forever),
			Lifetime:                 limit(&c.ServerLifetime, forever),
			IdleInTransactionTimeout: c.IdleTransactionTimeout,
		},
		Databases: map[string]proxy.PoolSettings{}, Roles: map[string]proxy.PoolSettings{}, Aliases: map[string]string{},

		ConsoleAlias: c.ConsoleAlias, MaxServerConnections: c.MaxServerConnections, ApplicationNameAddHost: c.ApplicationNameAddHost,
		LogConnections: c.LogConnections, LogDisconnections: c.LogDisconnections,

		RequireTLS:             c.ClientTLSSslmode != "allow",
		MaxBuffered:            int(c.MaxTotalBuffer),
		MaxClients:             c.MaxClients,
		MaxChannels:            c.MaxClientChannels,
		MaxStatements:          c.MaxClientStatements,
		StatementCache:         c.MaxPreparedStatements,
		LoginTimeout:           limit(&c.ClientLoginTimeout, forever),
		CacheUnnamedStatements: c.CacheUnnamedStatements,
		WarnOnLoss:             c.OnLoss == "warn",
	}
	for name, override := range c.Databases {
		pool := override.poolSettings()
		pool.MaxDatabaseBackends = limit(override.MaxDBConnections, unlimited)
		pool.MaxDatabaseClients = limit(override.MaxDBClientConnections, unlimited)
		if settings.Databases[name] = pool; override.DBName != "" {
			settings.Aliases[name] = override.DBName
		}
	}
	for name, override := range c.Roles {
		pool := override.poolSettings()
		pool.MaxRoleBackends = limit(override.MaxUserConnections, unlimited)
		pool.MaxRoleClients = limit(override.MaxUserClientConnections, unlimited)
		settings.Roles[name] = pool
	}
	for _, text := range c.ProxyProtocolNetworks {
		network, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil || network != network.Masked() {
			return settings, fmt.Errorf("--proxy-protocol-networks: %q is no network such as 10.0.0.0/8, or 10.0.0.7/32 for one address", text)
		}
		settings.ProxyNetworks = append(settings.ProxyNetworks, network)
	}
	var err error
	settings.TLS, err = c.clientTLS()
	return settings, err
}

func (o poolOverride) poolSettings() proxy.PoolSettings {
	return proxy.PoolSettings{
		Mode: limit(o.PoolMode, ""), Size: limit(o.PoolSize, unlimited), MinSize: limit(o.MinPoolSize, -1), ReserveSize: limit(o.ReservePoolSize, -1),
		Isolation:                limit(o.Isolation, ""),
		WaitTimeout:              limit(o.QueryWaitTimeout, forever),
		IdleTimeout:              limit(o.ServerIdleTimeout, forever),
		Lifetime:                 limit(o.ServerLifetime, forever),
		IdleInTransactionTimeout: limit(o.IdleTransactionTimeout, forever),
	}
}

// limit is zero for a setting that is absent, and none for one that is zero.
func limit[T comparable](setting *T, none T) (zero T) {
	switch {
	case setting == nil:
		return zero
	case *setting == zero:
		return none
	}
	return *setting
}

func (c *serveCommand) clientTLS() (*tls.Config, error) {
	if c.ClientTLSCertFile == "" && c.ClientTLSKeyFile == "" && c.ClientTLSCAFile == "" && c.ClientTLSSslmode == "allow" {
		return nil, nil
	}
	if c.ClientTLSCertFile == "" || c.ClientTLSKeyFile == "" {
		return nil, errors.New("TLS to clients needs both --client-tls-cert-file and --client-tls-key-file")
	}
	certificate, err := tls.LoadX509KeyPair(c.ClientTLSCertFile, c.ClientTLSKeyFile)
	if err != nil {
		return nil, fmt.Errorf("load the certificate %s and the key %s: %w", c.ClientTLSCertFile, c.ClientTLSKeyFile, err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{certificate}}
	return config, c.verifyClients(config)
}

func (c *serveCommand) verifyClients(config *tls.Config) error {
	required := strings.HasPrefix(c.ClientTLSSslmode, "verify-")
	if c.ClientTLSCAFile == "" {
		if required {
			return fmt.Errorf("--client-tls-sslmode %s needs --client-tls-ca-file", c.ClientTLSSslmode)
		}
		return nil
	}
	authorities, err := os.ReadFile(c.ClientTLSCAFile)
	if err != nil {
		return fmt.Errorf("--client-tls-ca-file: %w", err)
	}
	config.ClientCAs, config.ClientAuth = x509.NewCertPool(), tls.VerifyClientCertIfGiven
	if required {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	if !config.ClientCAs.AppendCertsFromPEM(authorities) {
		return fmt.Errorf("--client-tls-ca-file: %s holds no certificate in PEM", c.ClientTLSCAFile)
	}
	return nil
}

func (c *serveCommand) authConfig(postgres *upstream.Server, log *slog.Logger) auth.Config {
	return auth.Config{
		Upstream: postgres, Log: log, Mode: c.Auth, UserFile: c.AuthFile, Query: c.AuthQuery,
		HBAFile: c.AuthHBAFile, ClientCA: c.ClientTLSCAFile != "", ConsoleAlias: c.ConsoleAlias, CacheTTL: c.LoginCacheTTL,
	}
}

// checkTrust keeps a server without passwords off the network, unless that was asked for by name.
func (c *serveCommand) checkTrust(addresses []*net.TCPAddr) error {
	for _, address := range addresses {
		if c.Auth == auth.Trust && !c.AllowRemoteTrust && isRemote(address) {
			return fmt.Errorf("with --auth trust, anyone who can reach %s could log in as any role: listen on loopback, use --auth scram, or add --allow-remote-trust", address)
		}
	}
	return nil
}

func isRemote(address *net.TCPAddr) bool { return !address.IP.IsLoopback() }

func (c *serveCommand) admins(postgres *upstream.Server) []string {
	if len(c.AdminUsers) == 0 {
		return []string{postgres.ServiceRole()}
	}
	return c.AdminUsers
}
