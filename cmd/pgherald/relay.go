package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/cmd/internal/relaymetrics"
	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

func init() {
	subcommands = append(subcommands, kong.DynamicCommand("relay", "Turn an outbox table's rows into jobs or NATS messages.", "", &relayCommand{}))
}

type relayCommand struct {
	Start relayRunCommand  `cmd:"" name:"run" default:"withargs" help:"Run the relay. This is the default."`
	Drop  relayDropCommand `cmd:"" help:"Remove a relay's slot, publication, trigger and checkpoint."`
}

// Help stands in for the flags, which belong to the default subcommand.
func (*relayCommand) Help() string {
	return "For example:\n\n\tpgherald relay --upstream DSN --table outbox --to jobs:QUEUE|nats://... [--mode wal|poll]\n\n" +
		"`pgherald relay run --help` lists all its flags."
}

type relayRunCommand struct {
	UpstreamPasswordCommand string `secret:"" placeholder:"COMMAND" help:"A shell command that prints the password, such as a short-lived token."`

	Upstream string `required:"" secret:"" placeholder:"DSN" help:"Postgres itself, not a pooler, and the database of the table."`
	Table    string `placeholder:"NAME" help:"The table to follow. Without it, the file's [[relay]] sections are run."`
	To       string `secret:"" placeholder:"jobs:QUEUE|nats://..." help:"The destination."`
	Mode     string `placeholder:"wal|poll" help:"Logical replication (wal, the default), or a trigger and NOTIFY (poll)."`
	Name     string `placeholder:"NAME" help:"The relay's name; by default the table's. Processes with one name take turns."`

	JobDatabases []string `placeholder:"NAME" help:"The databases whose job schema and tables are trusted with this role's rights; * is all."`

	IDColumn        string `name:"id-column" group:"Columns" placeholder:"id" help:"The event's id."`
	AggregateColumn string `group:"Columns" placeholder:"aggregate_id" help:"What events are kept in order by."`
	TypeColumn      string `group:"Columns" placeholder:"event_type" help:"The job's kind, or the end of the subject."`
	PayloadColumn   string `group:"Columns" placeholder:"payload" help:"The job's arguments, or the message's body."`
	MetaColumn      string `group:"Columns" placeholder:"NAME" help:"A JSON object for the job's meta, such as a trace's id."`

	IgnoreTypes   []string `placeholder:"PATTERN" help:"Event types to pass over; * stands for any text."`
	Backfill      bool     `help:"At the first start, also relay the rows that are in the table."`
	BackfillOrder []string `placeholder:"COLUMN" help:"What orders those rows; by default an integer id, or else storage."`
	DeleteSent    bool     `help:"Delete each row from the table once it has been relayed."`
	Redirect      bool     `help:"Accept a destination other than the one the relay had before."`
	WarnWALMiB    int64    `name:"warn-wal-mib" placeholder:"1024" help:"Warn when the slot retains this many MiB of WAL."`
	HTTPListen    string   `name:"http-listen" placeholder:"ADDR" help:"Serve /metrics and /healthz here."`

	NATSSubject     string `name:"nats-subject" group:"NATS" placeholder:"PREFIX" help:"What precedes the event type in subjects; by default the relay's name."`
	NATSIDPrefix    string `name:"nats-id-prefix" group:"NATS" placeholder:"TEXT" help:"What precedes the id in message ids, for tables that share a stream."`
	NATSCredentials string `name:"nats-credentials" group:"NATS" placeholder:"FILE" help:"A .creds file."`
	NATSCAFile      string `name:"nats-ca-file" group:"NATS" placeholder:"FILE" help:"The certificates that vouch for the broker."`

	Routes   []outbox.Route `kong:"-" toml:"route"`
	Relays   []relaySection `kong:"-" toml:"relay"`
	Clusters clusterTables  `kong:"-" toml:"clusters"`
}

func (c *relayRunCommand) Run(ctx context.Context, log *slog.Logger) error {
	relays, err := c.relays(log)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	if c.HTTPListen != "" {
		listener, err := net.Listen("tcp", c.HTTPListen)
		if err != nil {
			return fmt.Errorf("--http-listen: %w", err)
		}
		log.Info("ready", "http", listener.Addr().String())
		group.Go(func() error { return serveRelayMetrics(ctx, listener, relays) })
	}
	for _, relay := range slices.Concat(slices.Collect(maps.Values(relays))...) {
		group.Go(func() error { return relay.Run(ctx) })
	}
	return group.Wait()
}

// relays returns the relay that the flags describe, or else those of the file, by their label cluster.
func (c *relayRunCommand) relays(log *slog.Logger) (map[string][]*outbox.Relay, error) {
	topLevel := clusterSettings{Upstream: c.Upstream, UpstreamPasswordCommand: c.UpstreamPasswordCommand, JobDatabases: c.JobDatabases}
	trusts, err := c.Clusters.trustPolicies(topLevel, c.Relays)
	if err != nil {
		return nil, err
	}
	flags := outbox.Config{
		Name: c.Name, Table: c.Table, Mode: c.Mode, To: c.To, Routes: c.Routes, IgnoreTypes: c.IgnoreTypes,
		IDColumn: c.IDColumn, AggregateColumn: c.AggregateColumn, TypeColumn: c.TypeColumn, PayloadColumn: c.PayloadColumn,
		MetaColumn: c.MetaColumn,
		Backfill:   c.Backfill, BackfillOrder: c.BackfillOrder, DeleteSent: c.DeleteSent, Redirect: c.Redirect, WarnWALMiB: c.WarnWALMiB,
		NATSSubject: c.NATSSubject, NATSIDPrefix: c.NATSIDPrefix, NATSCredentials: c.NATSCredentials, NATSCAFile: c.NATSCAFile,
	}
	sections := c.Relays
	switch {
	case c.Table != "":
		sections = []relaySection{{Config: flags}}
	case len(sections) == 0:
		return nil, errors.New("give --table and --to, or a --config file with [[relay]] sections")
	case !reflect.DeepEqual(flags, outbox.Config{Name: c.Name, Backfill: c.Backfill, Redirect: c.Redirect}):
		return nil, errors.New("without --table the file's [[relay]] sections are run, and only --name, --backfill and --redirect apply to them: put the other settings in the sections")
	}
	relays := map[string][]*outbox.Relay{}
	for _, section := range sections {
		config, cluster, log := section.Config, "", log
		if len(c.Clusters) > 0 {
			cluster = section.clusterName()
			log = log.With("cluster", cluster)
		}
		config.Backfill, config.Redirect = config.Backfill || c.Backfill, config.Redirect || c.Redirect
		relay, err := outbox.New(relayConnection(trusts[section.clusterName()], config), config, log)
		if err != nil {
			return nil, err
		}
		stats := relay.Stats()
		if hasRelay(relays[cluster], stats) {
			return nil, fmt.Errorf("two [[relay]] sections have the name %q: give each its own", stats.Name)
		}
		if c.Name == "" || c.Name == stats.Name {
			relays[cluster] = append(relays[cluster], relay)
		}
	}
	if len(relays) == 0 {
		return nil, fmt.Errorf("no [[relay]] section has the name %q", c.Name)
	}
	return relays, nil
}

// relayConnection also asks who controls the table, unless the relay only reads the WAL, which runs none of the table's code.
func relayConnection(trust jobtrust.Policy, config outbox.Config) *pgx.ConnConfig {
	if config.Mode == "poll" || config.Backfill || config.DeleteSent {
		return trust.ConfigForTable(config.Database, config.Table)
	}
	return trust.Config(config.Database)
}

func serveRelayMetrics(ctx context.Context, listener net.Listener, relays map[string][]*outbox.Relay) error {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	for cluster, own := range relays {
		relaymetrics.InCluster(registry, cluster).MustRegister(relaymetrics.Collector(own...))
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	// It says that the process lives: restarting it would not help a relay that waits.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintln(w, "ok") // the client has gone
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	return nil
}

type relayDropCommand struct {
	UpstreamPasswordCommand string `secret:"" placeholder:"COMMAND" help:"A shell command that prints the password, such as a short-lived token."`

	Upstream string `required:"" secret:"" placeholder:"DSN" help:"Postgres itself, and the database of the table."`
	Name     string `placeholder:"NAME" help:"The relay's name."`
	Table    string `placeholder:"NAME" help:"Its table, if it was given no name."`

	JobDatabases []string `placeholder:"NAME" help:"The databases whose job schema and tables are trusted with this role's rights; * is all."`

	Relays   []relaySection `kong:"-" toml:"relay"`
	Clusters clusterTables  `kong:"-" toml:"clusters"`
}

func (c *relayDropCommand) Run(ctx context.Context, log *slog.Logger) error {
	topLevel := clusterSettings{Upstream: c.Upstream, UpstreamPasswordCommand: c.UpstreamPasswordCommand, JobDatabases: c.JobDatabases}
	trusts, err := c.Clusters.trustPolicies(topLevel, c.Relays)
	if err != nil {
		return err
	}
	if c.Name == "" && c.Table == "" {
		return errors.New("give --name or --table")
	}
	// A section of the file may put the relay in another database or cluster.
	sections := slices.DeleteFunc(c.Relays, func(section relaySection) bool {
		if c.Name == "" {
			return section.Table != c.Table
		}
		relay, err := outbox.New(trusts[section.clusterName()].Connect(section.Database), section.Config, log)
		return err != nil || relay.Stats().Name != c.Name
	})
	if len(sections) > 1 {
		return errors.New("several [[relay]] sections match: leave out --config, and give --name and the database in --upstream")
	}
	section := append(sections, relaySection{Config: outbox.Config{Name: c.Name, Table: c.Table}})[0]
	dropped, err := outbox.Drop(ctx, trusts[section.clusterName()].Config(section.Database), section.Config)
	if err == nil && len(dropped.Objects) == 0 {
		return errors.New("this database has no such relay: the table pgherald.relays lists those it has")
	}
	var report strings.Builder
	for _, object := range dropped.Objects {
		fmt.Fprintln(&report, "dropped", object)
	}
	if dropped.UnsentRows > 0 {
		fmt.Fprintf(&report, "%d rows were waiting and have not been relayed\n", dropped.UnsentRows)
	}
	if dropped.UnreadWALBytes > 0 {
		fmt.Fprintf(&report, "%d bytes of WAL were unread: rows inserted since the relay stopped have not been relayed\n", dropped.UnreadWALBytes)
	}
	_, printErr := fmt.Print(report.String())
	return errors.Join(err, printErr)
}
