package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/cmd/internal/admin"
	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue/outbox"
	"github.com/pgherald/pgherald/proxy"
)

// server joins the parts of serve, gateway and dev.
type server struct {
	log     *slog.Logger
	args    []string
	fixed   *serveCommand // as at start, for the settings that a reload cannot change
	current atomic.Pointer[settingsInForce]
	onReady func() // may be nil
	dev     bool   // asks for no password anywhere, and listens on loopback only

	eventsAccess atomic.Pointer[fanout.EventsAccess]

	reloading sync.Mutex
	shutdowns chan admin.Shutdown
	finish    func() // stops every part at once

	ports    ports
	peers    *sockets.Peers // nil without so_reuseport
	upstream *upstream.Server
	trust    jobtrust.Policy
	auth     *auth.Authenticator
	uplink   *fanout.Uplink // nil unless this is a gateway
	hub      *fanout.Hub    // nil without --grpc-listen
	events   *fanout.Events // nil without --events-listen
	router   *fanout.Router
	proxy    *proxy.Server
	jobs     *scheduler.Supervisor
	relays   []*outbox.Relay
	revivals []chan struct{} // one for each relay, signalled by a reload
	monitor  *monitor.Monitor
	console  *admin.Console
}

// newServer checks the settings, and opens nothing. The caller must call run.
func newServer(invoked *invocation, log *slog.Logger, hubs *fanout.Uplink) (_ *server, err error) {
	c := invoked.serverSettings()
	s := &server{log: log, args: invoked.args, fixed: c, uplink: hubs, shutdowns: make(chan admin.Shutdown, 1)}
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
	s.upstream.SetPasswordCommand(c.UpstreamPasswordCommand)
	s.trust = jobtrust.Policy{Connect: s.upstream.ServiceConfig, Named: c.JobDatabases}
	source := fanout.Postgres(s.upstream.ConnectService)
	if s.uplink != nil {
		source = s.uplink.Source()
	}
	s.router = fanout.New(source, fanout.Options{
		MaxSubscriberBytes: int(c.MaxClientLag), MaxTotalBytes: int(c.MaxTotalLag), Databases: s.databases(), Log: log,
	})
	if err := s.newHub(); err != nil {
		return nil, err
	}
	if err := s.newEvents(); err != nil {
		return nil, err
	}
	s.jobs = scheduler.NewSupervisor(s.trust.Config, log)
	if err := s.newRelays(); err != nil {
		return nil, err
	}
	if s.auth, err = auth.New(c.authConfig(s.upstream, log)); err != nil {
		return nil, err
	}
	s.monitor = &monitor.Monitor{
		Version: version(), Upstream: s.upstream, Router: s.router, Hub: s.hub, Uplink: s.uplink, Jobs: s.jobs, Relays: s.relays,
		Events: s.events, CheckLogins: s.auth.Check,
	}
	s.console = &admin.Console{
		Monitor: s.monitor, Log: log, Reload: s.reload, Settings: s.shownSettings,
		Admins:  func() []string { return s.current.Load().admins(s.upstream) },
		Readers: func() []string { return s.current.Load().StatsUsers }, Shutdown: s.requestShutdown,
	}
	s.proxy, err = proxy.New(proxy.Options{
		Log: log, Console: s.console.Serve, ForwardCancel: s.forwardCancel,
		Clusters: []proxy.Cluster{{
			Upstream: s.upstream, Auth: s.auth, Notifications: s.router, ForwardSignal: s.forwardSignal,
			DatabaseUsed: func(name string) {
				if c.JobScheduler && s.trust.Includes(name) {
					s.jobs.Use(name)
				}
			},
		}},
	}, settings)
	if err != nil {
		s.auth.Close()
		return nil, err
	}
	s.monitor.Proxy = s.proxy
	s.jobs.LimitConnections(func() int {
		return min(s.proxy.MaxServerConnections(""), cmp.Or(s.upstream.Health().Slots, math.MaxInt)) / 3
	})
	return s, nil
}

func (s *server) newRelays() error {
	seen := map[[2]string]bool{}
	for i, table := range s.fixed.Relays {
		database := relayConnection(s.trust, table)
		relay, err := outbox.New(database, table, s.log)
		if err != nil {
			return fmt.Errorf("[[relay]] number %d: %w", i+1, err)
		}
		name := [2]string{database.Database, relay.Stats().Name}
		if seen[name] {
			return fmt.Errorf("[[relay]] number %d: database %q already has a relay named %q", i+1, name[0], name[1])
		}
		seen[name], s.relays = true, append(s.relays, relay)
		s.revivals = append(s.revivals, make(chan struct{}, 1))
	}
	return nil
}

// runRelay never fails: a relay that has stopped is no reason to cut the clients off.
func (s *server) runRelay(ctx context.Context, relay *outbox.Relay, revive <-chan struct{}) error {
	for ctx.Err() == nil {
		err := relay.Run(ctx)
		if err == nil {
			break
		}
		stats := relay.Stats()
		s.log.Error("a relay has stopped", "relay", stats.Name, "database", stats.Database, "error", err)
		if errors.Is(err, outbox.ErrGap) {
			revive = nil // a routine reload must not pass over lost events
		} else {
			s.log.Info("a reload starts the relay again", "relay", stats.Name, "database", stats.Database)
		}
		watching, stopWatching := context.WithCancel(ctx)
		var watcher sync.WaitGroup
		watcher.Go(func() { relay.WatchSlot(watching) })
		select {
		case <-revive:
		case <-ctx.Done():
		}
		stopWatching()
		watcher.Wait()
	}
	return nil
}

// reviveRelays starts the relays that have stopped. One that is just stopping gets another try too.
func (s *server) reviveRelays() {
	for _, revive := range s.revivals {
		select {
		case revive <- struct{}{}:
		default:
		}
	}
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
	s.finish = finish
	parts, running := errgroup.WithContext(running)
	start := func(run func(context.Context) error) {
		parts.Go(func() error {
			if err := run(running); running.Err() == nil || !errors.Is(err, context.Canceled) {
				return err
			}
			return nil
		})
	}
	if s.joinPeers(); s.peers != nil {
		start(func(ctx context.Context) error { return s.peers.Serve(ctx, s.cancel) })
	}
	start(func(ctx context.Context) error { return s.proxy.Run(ctx, s.ports.clientListeners()...) })
	start(s.router.Run)
	if s.hub != nil {
		start(func(ctx context.Context) error { return s.hub.Run(ctx, s.ports.grpc) })
	}
	if s.events != nil {
		start(func(ctx context.Context) error { return s.events.Run(ctx, s.ports.events) })
	}
	if s.uplink != nil {
		start(func(ctx context.Context) error { return s.uplink.Run(ctx, s.cancel) })
	}
	start(s.console.Run)
	if s.fixed.JobScheduler {
		start(s.jobs.Run)
	}
	for i, relay := range s.relays {
		start(func(ctx context.Context) error { return s.runRelay(ctx, relay, s.revivals[i]) })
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
	end := func(waitForClients bool, signals int) error {
		start(func(ctx context.Context) error { return s.finishAtSignal(ctx, interrupts, signals) })
		s.drain(running, waitForClients)
		finish()
		return parts.Wait()
	}
	for {
		select {
		case <-hangups:
			_, _ = s.reload() // it logs the outcome
		case <-running.Done():
			return parts.Wait()
		case <-stop.Done():
			return end(s.fixed.SoReuseport, 2)
		case how := <-s.shutdowns:
			return end(how == admin.WaitForClients, 1)
		}
	}
}

// joinPeers lets cancel requests reach this process after a successor has taken the port.
func (s *server) joinPeers() {
	if !s.fixed.SoReuseport {
		return
	}
	var err error
	if s.peers, err = sockets.JoinPeers(s.ports.clientsAnd(s.ports.unix)[0].Addr().String()); err != nil {
		s.log.Warn("cancel requests will not pass between processes that share the port", "error", err)
	}
}

func (s *server) followPrimary(event string) {
	s.log.Warn(event, "upstream", s.upstream.Primary())
	s.proxy.Reconnect("")
}

// cancel interrupts a client of this process, and reports whether it has the key.
func (s *server) cancel(ctx context.Context, key []byte) bool {
	return s.console.Cancel(key) || s.proxy.Cancel(ctx, key)
}

func (s *server) forwardCancel(ctx context.Context, key []byte) {
	switch {
	case s.console.Cancel(key):
	case s.peers != nil && s.peers.Send(ctx, key):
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
