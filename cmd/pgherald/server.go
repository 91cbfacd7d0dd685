package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/cmd/internal/admin"
	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/proxy"
)

// operatorsOverdraft lets health checks and gateways in while clients and streams have all the descriptors.
const operatorsOverdraft = 4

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
	clusters []*cluster     // the default one first
	hub      *fanout.Hub    // nil without --grpc-listen
	events   *fanout.Events // nil without --events-listen
	proxy    *proxy.Server
	console  *admin.Console
}

// newServer checks the settings, and opens nothing. The caller must call run.
func newServer(invoked *invocation, log *slog.Logger, hubs *fanout.UplinkOptions) (_ *server, err error) {
	c := invoked.serverSettings()
	s := &server{log: log, args: invoked.args, fixed: c, shutdowns: make(chan admin.Shutdown, 1)}
	s.current.Store(&settingsInForce{c, config.Settings(invoked.parsed)})
	defer func() {
		if err != nil {
			s.close()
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
	if err := s.newClusters(hubs); err != nil {
		return nil, err
	}
	if err := s.newHub(); err != nil {
		return nil, err
	}
	if err := s.newRelays(); err != nil {
		return nil, err
	}
	s.console = &admin.Console{
		Log: log, Reload: s.reload, Settings: s.shownSettings,
		Admins:  func() []string { return s.current.Load().admins(s.clusters[0].upstream) },
		Readers: func() []string { return s.current.Load().StatsUsers }, Shutdown: s.requestShutdown,
	}
	options := proxy.Options{Log: log, Console: s.console.Serve, ForwardCancel: s.forwardCancel}
	for _, cluster := range s.clusters {
		options.Clusters = append(options.Clusters, cluster.forProxy())
	}
	if s.proxy, err = proxy.New(options, settings); err != nil {
		return nil, err
	}
	if err := s.newEvents(); err != nil {
		return nil, err
	}
	for _, cluster := range s.clusters {
		cluster.monitor = cluster.newMonitor()
		s.console.Clusters = append(s.console.Clusters, cluster.monitor)
	}
	return s, nil
}

// run serves until stop ends, and then drains.
func (s *server) run(stop context.Context) error {
	defer s.close()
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
	for _, c := range s.clusters {
		c.startParts(start)
	}
	descriptors := s.proxy.Descriptors()
	if s.hub != nil {
		start(func(ctx context.Context) error {
			return s.hub.Run(ctx, descriptors.Count(s.ports.grpc, operatorsOverdraft))
		})
	}
	if s.events != nil {
		start(func(ctx context.Context) error { return s.events.Run(ctx, descriptors.Count(s.ports.events, 0)) })
	}
	start(s.console.Run)
	s.warnOfFewFiles()
	if s.ports.http != nil {
		s.warnOfClosedSites()
		start(func(ctx context.Context) error {
			return s.newSites().Run(ctx, descriptors.Count(s.ports.http, operatorsOverdraft))
		})
	}

	s.log.Info("ready", append(s.ports.attributes(), "upstream", s.clusters[0].upstream.Primary(), "version", version())...)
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

// cancel interrupts a client of this process, and reports whether it has the key.
func (s *server) cancel(ctx context.Context, key []byte) bool {
	return s.console.Cancel(key) || s.proxy.Cancel(ctx, key)
}

func (s *server) forwardCancel(ctx context.Context, key []byte) {
	switch {
	case s.console.Cancel(key):
	case s.peers != nil && s.peers.Send(ctx, key):
	case s.hub != nil && s.hub.ForwardCancel(ctx, key):
	default:
		for _, c := range s.clusters { // a key does not tell its cluster
			if c.uplink != nil && c.uplink.ForwardCancel(ctx, key) {
				return
			}
		}
	}
}

func (s *server) warnOfFewFiles() {
	if files, err := sockets.DescriptorLimit(); err == nil && files < uint64(s.fixed.MaxClients*len(s.clusters)) {
		s.log.Warn("the limit on open files is below max_clients; raise it with ulimit -n or LimitNOFILE",
			"files", files, "max_clients", s.fixed.MaxClients*len(s.clusters))
	}
}
