package main

import (
	"errors"

	"github.com/pgherald/pgherald/cmd/internal/web"
	"github.com/pgherald/pgherald/internal/auth"
)

func (s *server) newSites() (sites web.Sites) {
	for _, c := range s.clusters {
		sites = append(sites, &web.Site{
			Monitor: c.monitor, Log: c.log, Trust: c.trust,
			Password: func() string { return s.current.Load().HTTPPassword },
			Admin:    func() bool { return s.dev || s.current.Load().HTTPAdmin },

			TrustsLoopback: func() bool { return s.current.Load().Auth == auth.Trust },
		})
	}
	return sites
}

func (s *server) warnOfClosedSites() {
	if s.fixed.HTTPPassword == "" && s.fixed.Auth != auth.Trust {
		s.log.Warn("http_listen serves only /healthz and /readyz: the web console and /metrics need http_password")
	}
}

func (c *serveCommand) checkHTTPAdmin() error {
	if c.HTTPAdmin && c.HTTPPassword == "" {
		return errors.New("--http-admin needs --http-password, or every account on this machine could read and delete jobs")
	}
	return nil
}
