package proxy

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
)

// Config says which Postgres a server stands in front of, and how its clients log in.
type Config struct {
	// Upstream names the server and the service role, as a URL or key=value pairs. With several hosts the primary is followed.
	Upstream string
	// Auth is "scram" (the default), "password" or "trust". With "trust", whoever reaches a listener can log in as any role.
	Auth string
	// AuthFile is the path of roles and their verifiers, in the format of PgBouncer's userlist.txt. Default: none.
	AuthFile string
	// AuthQuery returns the name and the verifier of the role $1. Default: read pg_authid.
	AuthQuery string
	// Log defaults to slog.Default().
	Log *slog.Logger
}

// Open returns a server that is complete in itself: it pools, and LISTEN works
// through it. It does not connect. Call Run, which releases everything when it returns.
func Open(config Config, settings Settings) (*Server, error) {
	log := cmp.Or(config.Log, slog.Default())
	postgres, err := upstream.New(config.Upstream)
	if err != nil {
		return nil, err
	}
	logins, err := auth.New(auth.Config{Upstream: postgres, Log: log, Mode: config.Auth, UserFile: config.AuthFile, Query: config.AuthQuery})
	if err != nil {
		return nil, err
	}
	router := fanout.New(fanout.Postgres(postgres.ConnectService), fanout.Options{Log: log})
	s, err := New(Options{Clusters: []Cluster{{Upstream: postgres, Auth: logins, Notifications: router}}, Log: log}, settings)
	if err != nil {
		logins.Close()
		return nil, err
	}
	s.parts = []func(context.Context) error{
		router.Run,
		func(ctx context.Context) error {
			defer logins.Close()
			return postgres.Watch(ctx, func(event string) {
				log.Warn(event, "upstream", postgres.Primary())
				s.Reconnect("")
			})
		},
	}
	return s, nil
}
