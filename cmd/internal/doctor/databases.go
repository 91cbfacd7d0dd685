package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

type runner func(name string, check func(context.Context) finding)

// jobDatabases returns that of upstream, those that the settings name, and all others that could get a scheduler.
func (e *examination) jobDatabases(ctx context.Context) (expected, others []string, err error) {
	expected = append([]string{e.Upstream.ServiceDatabase()}, e.Trust.Named...)
	for _, relay := range e.Relays {
		expected = append(expected, relay.Stats().Database)
	}
	expected = slices.DeleteFunc(expected, func(name string) bool { return name == jobtrust.All })
	slices.Sort(expected)
	rows, _ := e.conn.Query(ctx, // rows carries the error
		"SELECT datname::text FROM pg_database WHERE datallowconn AND NOT datistemplate AND has_database_privilege(oid, 'CONNECT') ORDER BY 1")
	others, err = pgx.CollectRows(rows, pgx.RowTo[string])
	others = slices.DeleteFunc(others, func(name string) bool { return slices.Contains(expected, name) || !e.Trust.Includes(name) })
	return slices.Compact(expected), others, err
}

func (e *examination) examineDatabases(ctx context.Context, run runner) {
	var expected, others []string
	run("job scheduler", func(ctx context.Context) finding {
		var err error
		expected, others, err = e.jobDatabases(ctx)
		switch {
		case err != nil:
			return failWith(err)
		case !e.JobScheduler:
			return ok("off in this process")
		}
		return ok("on")
	})
	for _, name := range expected {
		e.examineDatabase(ctx, run, name, true)
	}
	if e.JobScheduler {
		for _, name := range others {
			e.examineDatabase(ctx, run, name, false)
		}
	}
}

// examineDatabase only warns of a database that the settings do not name, since it may be none of this server's business.
func (e *examination) examineDatabase(ctx context.Context, run runner, name string, expected bool) {
	runHere := func(title string, check func(context.Context) finding) {
		run(title, func(ctx context.Context) finding {
			found := check(ctx)
			found.text += fmt.Sprintf(" (database %q)", name)
			if !expected && found.verdict == failed {
				found.verdict = "warn"
			}
			return found
		})
	}
	config := e.Trust.Config(name)
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.RuntimeParams["search_path"] = "pg_catalog, pg_temp" // the database's owner can set another default
	connecting, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	conn, err := pgx.ConnectConfig(connecting, config)
	if err != nil {
		runHere("job schema", func(context.Context) finding { return e.explainConnection(err) })
		return
	}
	defer func() { _ = conn.Close(ctx) }()
	here := &examination{Subject: e.Subject, Cluster: e.Cluster, conn: conn}
	runHere("job schema", here.checkJobSchema)
	runHere("channels", here.checkChannels)
	if e.JobScheduler && !e.Trust.Includes(name) {
		runHere("job scheduler", func(context.Context) finding {
			return warn("job_databases leaves this database out").fixBy("Add it, unless a Go worker runs its scheduler.")
		})
	}
}

func (e *examination) explainConnection(err error) finding {
	refusal, refused := errors.AsType[jobtrust.Refusal](err)
	switch {
	case !refused:
		return failWith(err).fixBy("Check that the database exists, and that the service role has CONNECT on it.")
	case refusal.Code == jobtrust.NoSchemaCode:
		return ok(notInstalled)
	case !e.JobScheduler:
		return warn("%s", refusal.Message)
	}
	return fail("%s", refusal.Message)
}

func checkRelay(ctx context.Context, relay *outbox.Relay) finding {
	stats := relay.Stats()
	var faults []string
	for _, fault := range relay.Check(ctx) {
		faults = append(faults, fault.Error())
	}
	if len(faults) > 0 {
		return fail("%q cannot start (database %q)", stats.Name, stats.Database).fixBy("%s", strings.Join(faults, "\n"+strings.Repeat(" ", 21)))
	}
	return ok("%q has what it needs in Postgres (database %q)", stats.Name, stats.Database)
}
