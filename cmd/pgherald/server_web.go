package main

import (
	"errors"

	"github.com/pgherald/pgherald/cmd/internal/web"
)

func (s *server) newSite() *web.Site {
	return &web.Site{
		Monitor: s.clusters[0].monitor, Log: s.log,
		Password: func() string { return s.current.Load().HTTPPassword },
		Admin:    func() bool { return s.dev || s.current.Load().HTTPAdmin },
		Trust:    s.clusters[0].trust,
	}
}

func (c *serveCommand) checkHTTPAdmin() error {
	if c.HTTPAdmin && c.HTTPPassword == "" {
		return errors.New("--http-admin needs --http-password, or every account on this machine could read and delete jobs")
	}
	return nil
}
