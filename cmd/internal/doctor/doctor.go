// Package doctor checks whether a server could do its work, and says what to
// fix. It changes nothing in Postgres; it sends one notification, on a channel of its own.
package doctor

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

const (
	checkTimeout      = 15 * time.Second
	certificateNotice = 14 * 24 * time.Hour
)

// Subject is the server that is examined.
type Subject struct {
	AuthMode             string
	ClientTLS            *tls.Config // nil without a certificate
	PoolSize, MaxClients int
	JobScheduler         bool
	Remote               bool // it listens off loopback
	Clusters             []Cluster
}

// Cluster is the part of a Subject that belongs to one Postgres.
type Cluster struct {
	Name                 string // empty if there is no other
	Upstream             *upstream.Server
	Auth                 *auth.Authenticator
	MaxServerConnections int // 0 takes it from max_connections
	Trust                jobtrust.Policy
	Relays               []*outbox.Relay // not running
	Readers              []string        // its databases with target = "standby"
}

// finding is the outcome of a check.
type finding struct {
	verdict   string
	text, fix string
}

const failed = "FAIL"

func ok(format string, args ...any) finding { return finding{"ok", fmt.Sprintf(format, args...), ""} }
func warn(format string, args ...any) finding {
	return finding{"warn", fmt.Sprintf(format, args...), ""}
}
func fail(format string, args ...any) finding {
	return finding{failed, fmt.Sprintf(format, args...), ""}
}

func (f finding) fixBy(format string, args ...any) finding {
	f.fix = fmt.Sprintf(format, args...)
	return f
}

// failWith takes the fix from the error's hint.
func failWith(err error) finding {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return fail("%s", refusal.Message).fixBy("%s", refusal.Hint)
	}
	return fail("%v", err)
}

type examination struct {
	Subject
	Cluster
	conn *pgx.Conn // set by checkConnection
}

// Examine writes a line for each check, and returns how many failed. Warnings do not count.
func Examine(ctx context.Context, out io.Writer, subject Subject) (failures int) {
	run := func(name string, check func(context.Context) finding) {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		found := check(ctx)
		line := fmt.Sprintf("%-4s  %-14s %s\n", found.verdict, name, found.text)
		if found.fix != "" {
			line += fmt.Sprintf("%20s %s\n", "fix:", found.fix)
		}
		if _, err := io.WriteString(out, line); err != nil || found.verdict == failed {
			failures++
		}
	}
	run("open files", subject.checkDescriptors)
	run("client TLS", subject.checkClientTLS)
	for _, cluster := range subject.Clusters {
		if cluster.Name != "" {
			_, _ = fmt.Fprintf(out, "\ncluster %s\n", cluster.Name) // the next check's line finds a writer that fails
		}
		(&examination{Subject: subject, Cluster: cluster}).examineCluster(ctx, cluster.naming(run))
	}
	return failures
}

// naming keeps a fix from sending the operator to the flag --upstream for a cluster that has a table.
func (c Cluster) naming(run runner) runner {
	return func(name string, check func(context.Context) finding) {
		run(name, func(ctx context.Context) finding {
			found := check(ctx)
			if c.Name != "" {
				found.fix = strings.ReplaceAll(found.fix, "--upstream", "this cluster's upstream")
			}
			return found
		})
	}
}

func (e *examination) examineCluster(ctx context.Context, run runner) {
	run("connection", e.checkConnection)
	if e.conn == nil {
		return
	}
	defer func() { _ = e.conn.Close(ctx) }()
	run("version", e.checkVersion)
	run("upstream TLS", e.checkUpstreamTLS)
	run("notifications", e.checkNotifications)
	run("notify queue", e.checkQueue)
	run("logins", e.checkLogins)
	run("backends", e.checkBackends)
	if len(e.Readers) > 0 {
		e.examineStandbys(ctx, run)
	}
	e.examineDatabases(ctx, run)
	run("relays", e.checkRelays)
	for _, relay := range e.Relays {
		run("relay", func(ctx context.Context) finding { return checkRelay(ctx, relay) })
	}
}

func (s Subject) checkDescriptors(context.Context) finding {
	files, err := sockets.DescriptorLimit()
	if err != nil {
		return failWith(err)
	}
	if files < uint64(s.MaxClients+s.PoolSize) {
		return warn("this shell's limit of %d is too low for %d clients and their backends", files, s.MaxClients).
			fixBy("Raise the hard limit (ulimit -Hn, or LimitNOFILE in the unit), or lower max_clients.")
	}
	return ok("the limit of %d covers %d clients", files, s.MaxClients)
}

func (s Subject) checkClientTLS(context.Context) finding {
	if s.ClientTLS == nil && s.Remote {
		return warn("clients on the network cannot use TLS").fixBy("Set client_tls_cert_file and client_tls_key_file.")
	}
	if s.ClientTLS == nil {
		return ok("not offered; all clients are on this machine")
	}
	expiry := s.ClientTLS.Certificates[0].Leaf.NotAfter
	date := expiry.UTC().Format(time.DateOnly)
	switch left := time.Until(expiry); {
	case left <= 0:
		return fail("the certificate expired on %s", date).fixBy("Renew it and send SIGHUP.")
	case left < certificateNotice:
		return warn("the certificate expires on %s", date).fixBy("Renew it and send SIGHUP.")
	}
	return ok("the certificate is valid until %s", date)
}
