package main

import (
	"errors"
	"slices"

	"github.com/pgherald/pgherald/cmd/internal/web"
)

func (s *server) newSite() *web.Site {
	return &web.Site{
		Monitor: s.monitor, Log: s.log,
		Password: func() string { return s.current.Load().HTTPPassword },
		Admin:    func() bool { return s.dev || s.current.Load().HTTPAdmin },
		JobDatabase: func(name string) bool {
			return len(s.fixed.JobDatabases) == 0 || name == s.upstream.ServiceDatabase() || slices.Contains(s.fixed.JobDatabases, name)
		},
	}
}

func (c *serveCommand) checkHTTPAdmin() error {
	if c.HTTPAdmin && c.HTTPPassword == "" {
		return errors.New("--http-admin needs --http-password, or every account on this machine could read and delete jobs")
	}
	return nil
}
