package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
)

// hubFlags make a server a hub.
type hubFlags struct {
	GRPCListen      string       `group:"Hub" name:"grpc-listen" placeholder:"ADDR" help:"Serve notifications over gRPC here, to gateways and other services. This needs a token or client certificates unless --auth is trust, and beyond loopback always, with TLS."`
	GRPCToken       string       `group:"Hub" name:"grpc-token" secret:"" placeholder:"TEXT" help:"The token that callers must give."`
	GRPCTLSCertFile string       `group:"Hub" name:"grpc-tls-cert-file" placeholder:"FILE" help:"The hub's certificate chain, in PEM. It is read for each new connection."`
	GRPCTLSKeyFile  string       `group:"Hub" name:"grpc-tls-key-file" placeholder:"FILE" help:"Its private key."`
	GRPCTLSCAFile   string       `group:"Hub" name:"grpc-tls-ca-file" placeholder:"FILE" help:"Callers must have a certificate from one of these authorities."`
	GRPCReplaySize  config.Bytes `group:"Hub" name:"grpc-replay-size" default:"64MiB" min:"64KiB" help:"The most notifications kept for one gateway and database until it has them. All together get four times as much."`
}

// hubOptions reads the certificates. The caller adds Cancel.
func (f *hubFlags) hubOptions() (options fanout.HubOptions, err error) {
	options = fanout.HubOptions{Token: f.GRPCToken, ReplayBytes: int(f.GRPCReplaySize)}
	if f.GRPCTLSCertFile == "" && f.GRPCTLSKeyFile == "" && f.GRPCTLSCAFile == "" {
		return options, nil
	}
	if f.GRPCTLSCertFile == "" || f.GRPCTLSKeyFile == "" {
		return options, errors.New("TLS on the hub needs both --grpc-tls-cert-file and --grpc-tls-key-file")
	}
	current, err := renewableCertificate(f.GRPCTLSCertFile, f.GRPCTLSKeyFile)
	if err != nil {
		return options, err
	}
	options.TLS = &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current(), nil }}
	if f.GRPCTLSCAFile != "" {
		options.TLS.ClientAuth = tls.RequireAndVerifyClientCert
		options.TLS.ClientCAs, err = loadAuthorities(f.GRPCTLSCAFile)
	}
	return options, err
}

// checkGuard keeps the hub from being an easier way in than a client's login.
func (f *hubFlags) checkGuard(authMode string) error {
	if f.GRPCListen != "" && f.GRPCToken == "" && f.GRPCTLSCAFile == "" && authMode != auth.Trust {
		return errors.New("--grpc-listen needs --grpc-token or --grpc-tls-ca-file, " +
			"or every account on this machine could read the notifications of every database")
	}
	return nil
}

// newHub leaves s.hub nil without --grpc-listen.
func (s *server) newHub() error {
	if s.ports.grpcAddr == nil {
		return nil
	}
	options, err := s.fixed.hubOptions()
	if err != nil {
		return err
	}
	first := s.clusters[0]
	options.Cancel, options.Signal, options.Cluster = s.cancel, first.signal, first.upstream.Cluster
	options.Others = map[string]fanout.HubCluster{}
	for _, c := range s.clusters[1:] {
		options.Others[c.name] = fanout.HubCluster{Router: c.router, Signal: c.signal, Cluster: c.upstream.Cluster}
	}
	options.Healthy = func() bool {
		return slices.ContainsFunc(s.clusters, func(c *cluster) bool { return c.upstream.Health().Err == nil })
	}
	s.hub = fanout.NewHub(first.router, options)
	if err := s.hub.CheckAddr(s.ports.grpcAddr); err != nil {
		return fmt.Errorf("%w: give --grpc-tls-cert-file and --grpc-tls-key-file, and --grpc-token or --grpc-tls-ca-file", err)
	}
	return s.fixed.checkGuard(s.fixed.Auth)
}

// databases is the one way by which gRPC calls and event streams reach a database.
func (c *cluster) databases() *fanout.Databases {
	return &fanout.Databases{
		Resolve:        c.server.resolve,
		Connect:        c.upstream.ServiceConfig,
		ConnectHistory: c.trust.Config,
		HasHistory: func(database string) bool {
			if !c.trust.Includes(database) {
				return false
			}
			c.jobs.Use(database)
			return true
		},
	}
}

// resolve finds the cluster and the database that a client of that name would get.
func (s *server) resolve(name string) (*fanout.Router, string) {
	table := s.current.Load().Databases[name]
	return s.clusterNamed(cmp.Or(table.Cluster, defaultCluster)).router, cmp.Or(table.DBName, name)
}

// renewableCertificate reads the files at each use, so that a renewal needs no
// restart. While they do not match, as in the middle of one, the last good pair serves.
func renewableCertificate(certFile, keyFile string) (func() *tls.Certificate, error) {
	var last atomic.Pointer[tls.Certificate]
	load := func() error {
		certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return fmt.Errorf("load the certificate %s and the key %s: %w", certFile, keyFile, err)
		}
		last.Store(&certificate)
		return nil
	}
	return func() *tls.Certificate {
		if err := load(); err != nil {
			slog.Warn("using the certificate that was loaded before", "error", err)
		}
		return last.Load()
	}, load()
}

func loadAuthorities(file string) (*x509.CertPool, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s holds no certificate in PEM", file)
	}
	return pool, nil
}
