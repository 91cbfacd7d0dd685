package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/poolconfig"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy"
)

// proxyDefaults are the defaults of the flags that the proxy's Go API has too.
func proxyDefaults() kong.Vars {
	defaults := proxy.Defaults()
	return kong.Vars{
		"max_clients":             strconv.Itoa(defaults.MaxClients),
		"max_client_channels":     strconv.Itoa(defaults.MaxChannels),
		"max_client_statements":   strconv.Itoa(defaults.MaxStatements),
		"max_prepared_statements": strconv.Itoa(defaults.StatementCache),
		"max_total_buffer":        config.Bytes(defaults.MaxBuffered).String(),
		"client_login_timeout":    defaults.LoginTimeout.String(),
	}
}

func (c *serveCommand) proxySettings() (proxy.Settings, error) {
	settings := proxy.Settings{
		Pool:      poolconfig.FromFlags(c.Pool),
		Databases: map[string]proxy.PoolSettings{}, Roles: map[string]proxy.PoolSettings{}, Aliases: map[string]string{},

		ConsoleAlias: c.ConsoleAlias, MaxServerConnections: c.MaxServerConnections, ApplicationNameAddHost: c.ApplicationNameAddHost,
		LogConnections: c.LogConnections, LogDisconnections: c.LogDisconnections,

		RequireTLS:             c.ClientTLSSslmode != "allow",
		MaxBuffered:            int(c.MaxTotalBuffer),
		MaxClients:             c.MaxClients,
		MaxChannels:            c.MaxClientChannels,
		MaxStatements:          c.MaxClientStatements,
		StatementCache:         c.MaxPreparedStatements,
		LoginTimeout:           cmp.Or(c.ClientLoginTimeout, poolconfig.Forever),
		CacheUnnamedStatements: c.CacheUnnamedStatements,
		WarnOnLoss:             c.OnLoss == "warn",
	}
	for name, override := range c.Databases {
		settings.Databases[name] = override.Pool
		if override.DBName != "" {
			settings.Aliases[name] = override.DBName
		}
	}
	for name, override := range c.Roles {
		settings.Roles[name] = override.Pool
	}
	if err := c.addReaders(&settings); err != nil {
		return settings, err
	}
	if err := c.placeDatabases(&settings); err != nil {
		return settings, err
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
