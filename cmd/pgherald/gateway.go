package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/pgherald/pgherald/fanout"
)

// gatewayCommand is serve with a hub as the source of notifications.
type gatewayCommand struct {
	Hub            []string `group:"Gateway" required:"" placeholder:"ADDR" help:"The --grpc-listen addresses of the hubs. One is used until it fails, then the next. Beyond loopback TLS is always used."`
	HubToken       string   `group:"Gateway" secret:"" placeholder:"TEXT" help:"The hubs' --grpc-token."`
	HubTLSCAFile   string   `group:"Gateway" name:"hub-tls-ca-file" placeholder:"FILE" help:"The authorities that vouch for the hubs, in PEM. By default, the system's."`
	HubTLSCertFile string   `group:"Gateway" name:"hub-tls-cert-file" placeholder:"FILE" help:"The certificate chain shown to hubs that ask for one. It is read for each new connection."`
	HubTLSKeyFile  string   `group:"Gateway" name:"hub-tls-key-file" placeholder:"FILE" help:"Its private key."`
	GatewayName    string   `group:"Gateway" placeholder:"TEXT" help:"What the hub calls this gateway. By default, the host's name and the process id."`

	serveCommand
}

func (c *gatewayCommand) Run(ctx context.Context, log *slog.Logger, invoked *invocation) error {
	hubs, err := c.uplinkOptions()
	if err != nil {
		return settingsError{err}
	}
	s, err := newServer(invoked, log, hubs)
	if err != nil {
		return err
	}
	return s.run(ctx)
}

// uplinkOptions are those that all clusters have in common.
func (c *gatewayCommand) uplinkOptions() (_ *fanout.UplinkOptions, err error) {
	options := &fanout.UplinkOptions{Token: c.HubToken, Name: c.GatewayName}
	for _, addr := range c.Hub {
		options.Hubs = append(options.Hubs, strings.TrimSpace(addr))
	}
	if options.Name == "" {
		host, _ := os.Hostname() // The process id alone still tells something.
		options.Name = fmt.Sprintf("%s/%d", host, os.Getpid())
	}
	options.TLS, err = c.hubTLS()
	return options, err
}

func (c *gatewayCommand) hubTLS() (config *tls.Config, err error) {
	if (c.HubTLSCertFile == "") != (c.HubTLSKeyFile == "") {
		return nil, errors.New("a gateway's certificate needs both --hub-tls-cert-file and --hub-tls-key-file")
	}
	if c.HubTLSCAFile == "" && c.HubTLSCertFile == "" {
		return nil, nil
	}
	config = &tls.Config{}
	if c.HubTLSCertFile != "" {
		current, err := renewableCertificate(c.HubTLSCertFile, c.HubTLSKeyFile)
		if err != nil {
			return nil, err
		}
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current(), nil }
	}
	if c.HubTLSCAFile != "" {
		config.RootCAs, err = loadAuthorities(c.HubTLSCAFile)
	}
	return config, err
}
