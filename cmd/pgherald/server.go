package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/config"
	"github.com/pgherald/pgherald/internal/ops/admin"
	"github.com/pgherald/pgherald/internal/ops/monitor"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/socket/sockets"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

// handoverTime lets the last clients that a departing process accepted log in and start their work.
const handoverTime = 5 * time.Second

// server joins the parts of serve, gateway and dev.
type server struct {
	log     *slog.Logger
	args    []string
	fixed   *serveCommand // as at start, for the settings that a reload cannot change
	current atomic.Pointer[settingsInForce]
	onReady func() // may be nil
	dev     bool   // asks for no password anywhere, and listens on loopback only

	reloading sync.Mutex

	ports    ports
	upstream *upstream.Server
	auth     *auth.Authenticator
	uplink   *fanout.Uplink // nil unless this is a gateway
	hub      *fanout.Hub    // nil without --grpc-listen
	router   *fanout.Router
	proxy    *proxy.Server
	jobs     *scheduler.Supervisor
	relays   []*outbox.Relay
	monitor  *monitor.Monitor
	console  *admin.Console
}

// newServer checks the settings, and opens nothing. The caller must call run.
func newServer(invoked *invocation, log *slog.Logger, hubs *fanout.Uplink) (_ *server, err error) {
	c := invoked.serverSettings()
	s := &server{log: log, args: invoked.args, fixed: c, uplink: hubs}
	s.current.Store(&settingsInForce{c, config.Settings(invoked.parsed)})
	defer func() {
		if err != nil {
			err = settingsError{err}
		}
	}()

	settings, err := c.proxySettings()
	if err != nil {
		return nil, err
	}
	if s.ports, err = resolvePorts(c); err != nil {
		return nil, err
	}
	if s.upstream, err = upstream.New(c.Upstream); err != nil {
		return nil, err
	}
	source := fanout.Postgres(s.upstream.ConnectService)
	if s.uplink != nil {
		source = s.uplink.Source()
	}
	s.router = fanout.New(source, fanout.Options{
		MaxSubscriberBytes: int(c.MaxClientLag), MaxTotalBytes: int(c.MaxTotalLag), Log: log,
	})
	if err := s.newHub(); err != nil {
		return nil, err
	}
	s.jobs = scheduler.NewSupervisor(s.upstream.ServiceConfig, log)
	if err := s.newRelays(); err != nil {
		return nil, err
	}
	if s.auth, err = auth.New(c.authConfig(s.upstream, log)); err != nil {
		return nil, err
	}
	s.monitor = &monitor.Monitor{
		Version: version(), Upstream: s.upstream, Router: s.router, Hub: s.hub, Uplink: s.uplink, Jobs: s.jobs, Relays: s.relays,
	}
	s.console = &admin.Console{
		Monitor: s.monitor, Log: log, Reload: s.reload, Settings: s.shownSettings,
		Admins: func() []string { return s.current.Load().admins(s.upstream) },
	}
	s.proxy, err = proxy.New(proxy.Options{
		Upstream: s.upstream, Auth: s.auth, Notifications: s.router, Log: log,
		Console: s.console.Serve, ForwardCancel: s.forwardCancel,
		DatabaseUsed: func(name string) {
			if len(c.JobDatabases) == 0 || slices.Contains(c.JobDatabases, name) {
				s.jobs.Use(name)
			}
		},
	}, settings)
	if err != nil {
		s.auth.Close()
		return nil, err
	}
	s.monitor.Proxy = s.proxy
	return s, nil
}

func (s *server) newRelays() error {
	seen := map[[2]string]bool{}
	for i, table := range s.fixed.Relays {
		database := s.upstream.ServiceConfig(table.Database)
		relay, err := outbox.New(database, table, s.log)
		if err != nil {
			return fmt.Errorf("[[relay]] number %d: %w", i+1, err)
		}
		name := [2]string{database.Database, relay.Stats().Name}
		if seen[name] {
			return fmt.Errorf("[[relay]] number %d: database %q already has a relay named %q", i+1, name[0], name[1])
		}
		seen[name], s.relays = true, append(s.relays, relay)
	}
	return nil
}

// runRelay never fails: a relay that has stopped is no reason to cut the clients off.
func (s *server) runRelay(ctx context.Context, relay *outbox.Relay) error {
	if err := relay.Run(ctx); err != nil {
		s.log.Error("a relay has stopped", "relay", relay.Stats().Name, "error", err)
		relay.WatchSlot(ctx)
	}
	return nil
}

// run serves until stop ends, and then drains.
func (s *server) run(stop context.Context) error {
	defer s.auth.Close()
	hangups, interrupts := make(chan os.Signal, 1), make(chan os.Signal, 2)
	signal.Notify(hangups, syscall.SIGHUP)
	signal.Notify(interrupts, os.Interrupt, syscall.SIGTERM)

	defer s.ports.close()
	if err := s.ports.open(stop, s.fixed); err != nil {
		return err
	}

	// The parts outlive the signal: a draining client still needs them.
	running, finish := context.WithCancel(context.WithoutCancel(stop))
	defer finish()
	parts, running := errgroup.WithContext(running)
	start := func(run func(context.Context) error) {
		parts.Go(func() error {
			if err := run(running); running.Err() == nil || !errors.Is(err, context.Canceled) {
				return err
			}
			return nil
		})
	}
	start(func(ctx context.Context) error { return s.proxy.Run(ctx, s.ports.clientListeners()...) })
	start(s.router.Run)
	if s.hub != nil {
		start(func(ctx context.Context) error { return s.hub.Run(ctx, s.ports.grpc) })
	}
	if s.uplink != nil {
		start(func(ctx context.Context) error { return s.uplink.Run(ctx, s.cancel) })
	}
	start(s.console.Run)
	start(s.jobs.Run)
	for _, relay := range s.relays {
		start(func(ctx context.Context) error { return s.runRelay(ctx, relay) })
	}
	start(func(ctx context.Context) error { return s.upstream.Watch(ctx, s.followPrimary) })
	start(s.warnOfFaults)
	if s.ports.http != nil {
		start(s.monitor.Probe)
		start(func(ctx context.Context) error { return s.newSite().Run(ctx, s.ports.http) })
	}

	s.log.Info("ready", append(s.ports.attributes(), "upstream", s.upstream.Primary(), "version", version())...)
	notifySystemd(s.log, "READY=1")
	if s.onReady != nil {
		s.onReady()
	}
	for {
		select {
		case <-hangups:
			_, _ = s.reload() // it logs the outcome
		case <-running.Done():
			return parts.Wait()
		case <-stop.Done():
			start(func(ctx context.Context) error { return s.finishAtSecondSignal(ctx, interrupts, finish) })
			s.drain(running)
			finish()
			return parts.Wait()
		}
	}
}

func (s *server) drain(ctx context.Context) {
	timeout := limit(&s.current.Load().DrainTimeout, forever)
	s.log.Info("draining; a second signal stops at once", "clients", s.proxy.Report().Clients)
	notifySystemd(s.log, "STOPPING=1")
	if s.fixed.SoReuseport {
		s.handOver(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := s.proxy.Drain(ctx); err != nil {
		s.log.Warn("closing the clients that have not finished", "clients", s.proxy.Report().Clients, "error", err)
	}
}

func (s *server) handOver(ctx context.Context) {
	if err := s.ports.withdraw(ctx); err != nil {
		s.log.Warn("could not hand the ports over cleanly", "error", err)
	}
	ctx, cancel := context.WithTimeout(ctx, handoverTime)
	defer cancel()
	// The first wait is unconditional: a connection counts as a client only once it has sent its start-up packet.
	for remain := true; remain; remain = s.proxy.Report().Clients > 0 {
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return
		}
	}
}

func (s *server) finishAtSecondSignal(ctx context.Context, interrupts <-chan os.Signal, finish func()) error {
	for range 2 {
		select {
		case <-interrupts:
		case <-ctx.Done():
			return nil
		}
	}
	finish()
	return nil
}

func (s *server) followPrimary() {
	s.log.Warn("the primary has moved; reconnecting", "upstream", s.upstream.Primary())
	s.proxy.Reconnect("")
	if s.uplink == nil {
		s.router.Reconnect()
	}
}

// cancel interrupts a client of this process, and reports whether it has the key.
func (s *server) cancel(ctx context.Context, key []byte) bool {
	return s.console.Cancel(key) || s.proxy.Cancel(ctx, key)
}

func (s *server) forwardCancel(ctx context.Context, key []byte) {
	switch {
	case s.console.Cancel(key):
	case s.hub != nil && s.hub.ForwardCancel(ctx, key):
	case s.uplink != nil:
		s.uplink.ForwardCancel(ctx, key)
	}
}

// warnOfFaults says at start what clients would otherwise be the first to find.
// None of it stops the server: Postgres may simply be starting too.
func (s *server) warnOfFaults(ctx context.Context) error {
	if files, err := sockets.DescriptorLimit(); err == nil && files < uint64(s.fixed.MaxClients) {
		s.log.Warn("the limit on open files is below max_clients; raise it with ulimit -n or LimitNOFILE", "files", files, "max_clients", s.fixed.MaxClients)
	}
	if err := s.auth.Check(ctx); err != nil && ctx.Err() == nil {
		s.log.Warn("clients cannot log in at present; pgherald doctor says what to fix", "error", err)
	}
	return nil
}
