package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/token"
)

// eventsFlags make a server stream published messages to browsers.
type eventsFlags struct {
	EventsListen string `group:"Browsers" placeholder:"ADDR" help:"Serve published messages here, as server-sent events. Needs --events-jwt-secret or --events-jwks."`
	tokenFlags
	EventsJWKS        string   `group:"Browsers" name:"events-jwks" reload:"" placeholder:"FILE|URL" help:"The public keys that tokens may be signed for, as a JSON Web Key Set."`
	EventsOrigins     []string `group:"Browsers" reload:"" placeholder:"ORIGIN" help:"The sites whose pages may open streams, such as https://app.example.com, or * for all."`
	EventsMaxStreams  int      `group:"Browsers" default:"20000" min:"1" help:"The most streams."`
	EventsTLSCertFile string   `group:"Browsers" name:"events-tls-cert-file" placeholder:"FILE" help:"The certificate chain of that port, in PEM. It is read for each new connection."`
	EventsTLSKeyFile  string   `group:"Browsers" name:"events-tls-key-file" placeholder:"FILE" help:"Its private key."`
}

// tokenFlags are shared with channels token, so that one file or environment serves both.
type tokenFlags struct {
	EventsJWTSecret   string `group:"Browsers" name:"events-jwt-secret" reload:"" secret:"" placeholder:"TEXT" help:"The secret that tokens are signed with, of 32 bytes at least."`
	EventsJWTIssuer   string `group:"Browsers" name:"events-jwt-issuer" reload:"" placeholder:"TEXT" help:"The iss that tokens must have."`
	EventsJWTAudience string `group:"Browsers" name:"events-jwt-audience" reload:"" placeholder:"TEXT" help:"An aud that tokens must have."`
}

func (f *tokenFlags) tokenOptions() token.Options {
	return token.Options{Secret: f.EventsJWTSecret, Issuer: f.EventsJWTIssuer, Audience: f.EventsJWTAudience}
}

// eventsAccess reads a key set that is a file.
func (f *eventsFlags) eventsAccess(log *slog.Logger) (_ *fanout.EventsAccess, err error) {
	if f.EventsListen != "" && f.EventsJWTSecret == "" && f.EventsJWKS == "" {
		return nil, errors.New("--events-listen needs --events-jwt-secret or --events-jwks, since no stream opens without a token")
	}
	access, options := &fanout.EventsAccess{}, f.tokenOptions()
	options.KeySet = f.EventsJWKS
	if access.Tokens, err = token.NewVerifier(options, log); err != nil {
		return nil, fmt.Errorf("--events-jwt-secret or --events-jwks: %w", err)
	}
	for _, site := range f.EventsOrigins {
		origin, err := originOf(strings.TrimSpace(site))
		if err != nil {
			return nil, err
		}
		access.Origins = append(access.Origins, origin)
	}
	return access, nil
}

// originOf spells a site as browsers do.
func originOf(site string) (string, error) {
	if site == "*" {
		return site, nil
	}
	origin := strings.TrimSuffix(strings.ToLower(site), "/")
	address, err := url.Parse(origin)
	if err != nil || origin != address.Scheme+"://"+address.Host || address.Host == "" || strings.Contains(origin, "*") {
		return "", fmt.Errorf("--events-origins: %q must be * or one site without a path, such as https://app.example.com", site)
	}
	return strings.TrimSuffix(origin, map[string]string{"http": ":80", "https": ":443"}[address.Scheme]), nil
}

// newEvents leaves s.events nil without --events-listen.
func (s *server) newEvents() error {
	c := s.fixed
	access, err := c.eventsAccess(s.log)
	if err != nil || s.ports.eventsAddr == nil {
		return err
	}
	s.eventsAccess.Store(access)
	options := fanout.EventsOptions{
		Access: func() fanout.EventsAccess { return *s.eventsAccess.Load() }, MaxStreams: c.EventsMaxStreams, Page: devPage{s},
	}
	shared := s.proxy.Descriptors().Limit()
	options.MaxSockets = shared - shared/10 // Anyone can open those, so some are left to clients.
	if (c.EventsTLSCertFile == "") != (c.EventsTLSKeyFile == "") {
		return errors.New("TLS to browsers needs both --events-tls-cert-file and --events-tls-key-file")
	}
	if c.EventsTLSCertFile != "" {
		current, err := renewableCertificate(c.EventsTLSCertFile, c.EventsTLSKeyFile)
		if err != nil {
			return err
		}
		options.TLS = &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current(), nil }}
	}
	s.events = fanout.NewEvents(s.clusters[0].router, options)
	return nil
}
