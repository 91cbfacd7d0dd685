package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/internal/sockets"
)

// defaultPort names the Unix socket of a server that has no TCP address.
const defaultPort = 6432

// ports are a server's listening sockets. What was not asked for is nil.
type ports struct {
	clientAddrs                    []*net.TCPAddr
	httpAddr, grpcAddr, eventsAddr *net.TCPAddr

	clients                  []*sockets.Listener
	unix, http, grpc, events *sockets.Listener
}

func resolvePorts(c *serveCommand) (p ports, err error) {
	for _, address := range c.Listen {
		resolved, err := sockets.Resolve(strings.TrimSpace(address))
		if err != nil {
			return p, fmt.Errorf("--listen: %w", err)
		}
		p.clientAddrs = append(p.clientAddrs, resolved)
	}
	if len(p.clientAddrs) == 0 && c.UnixSocketDir == "" {
		return p, errors.New("clients need a way in: give --listen or --unix-socket-dir")
	}
	if c.HTTPListen != "" {
		if p.httpAddr, err = sockets.Resolve(c.HTTPListen); err != nil {
			return p, fmt.Errorf("--http-listen: %w", err)
		}
	}
	if c.GRPCListen != "" {
		if p.grpcAddr, err = sockets.Resolve(c.GRPCListen); err != nil {
			return p, fmt.Errorf("--grpc-listen: %w", err)
		}
	}
	if c.EventsListen != "" {
		if p.eventsAddr, err = sockets.Resolve(c.EventsListen); err != nil {
			return p, fmt.Errorf("--events-listen: %w", err)
		}
	}
	return p, errors.Join(c.checkTrust(p.clientAddrs), c.checkHTTPAdmin())
}

// open takes the clients' ports last: on a shared port, a process that fails afterwards would reset connections.
func (p *ports) open(ctx context.Context, c *serveCommand) (err error) {
	if p.httpAddr != nil {
		if p.http, err = sockets.ListenTCP(ctx, p.httpAddr, c.SoReuseport); err != nil {
			return fmt.Errorf("--http-listen: %w", err)
		}
	}
	if p.grpcAddr != nil {
		if p.grpc, err = sockets.ListenTCP(ctx, p.grpcAddr, c.SoReuseport); err != nil {
			return fmt.Errorf("--grpc-listen: %w", err)
		}
	}
	if p.eventsAddr != nil {
		if p.events, err = sockets.ListenTCP(ctx, p.eventsAddr, c.SoReuseport); err != nil {
			return fmt.Errorf("--events-listen: %w", err)
		}
	}
	for _, address := range p.clientAddrs {
		listener, err := sockets.ListenTCP(ctx, address, c.SoReuseport)
		if err != nil {
			return fmt.Errorf("--listen: %w", err)
		}
		p.clients = append(p.clients, listener)
	}
	if c.UnixSocketDir != "" {
		port := defaultPort
		if len(p.clients) > 0 {
			port = p.clients[0].Addr().(*net.TCPAddr).Port
		}
		if p.unix, err = sockets.ListenUnix(c.UnixSocketDir, port, c.SoReuseport); err != nil {
			return fmt.Errorf("--unix-socket-dir: %w", err)
		}
	}
	return nil
}

func (p *ports) clientListeners() (listeners []net.Listener) {
	for _, listener := range p.clientsAnd(p.unix) {
		listeners = append(listeners, listener)
	}
	return listeners
}

func (p *ports) clientsAnd(others ...*sockets.Listener) []*sockets.Listener {
	return slices.DeleteFunc(slices.Concat(p.clients, others), func(l *sockets.Listener) bool { return l == nil })
}

func (p *ports) all() []*sockets.Listener { return p.clientsAnd(p.unix, p.http, p.grpc, p.events) }

// withdraw gives up the clients' ports, or all.
func (p *ports) withdraw(ctx context.Context, all bool) error {
	listeners := p.clientsAnd(p.unix)
	if all {
		listeners = p.all()
	}
	var withdrawing errgroup.Group
	for _, listener := range listeners {
		withdrawing.Go(func() error { return listener.Withdraw(ctx) })
	}
	return withdrawing.Wait()
}

func (p *ports) close() {
	for _, listener := range p.all() {
		_ = listener.Close() // the process is ending
	}
}

// attributes are the addresses really in use, for the log: scripts that ask for port 0 read them there.
func (p *ports) attributes() (attributes []any) {
	var clients []string
	for _, listener := range p.clients {
		clients = append(clients, listener.Addr().String())
	}
	add := func(key string, listener *sockets.Listener) {
		if listener != nil {
			attributes = append(attributes, key, listener.Addr().String())
		}
	}
	attributes = append(attributes, "listen", strings.Join(clients, ","))
	add("unix", p.unix)
	add("http", p.http)
	add("grpc", p.grpc)
	add("events", p.events)
	return attributes
}

// notifySystemd reports the state of a service of Type=notify.
func notifySystemd(log *slog.Logger, state string) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		_, err = conn.Write([]byte(state))
		err = errors.Join(err, conn.Close())
	}
	if err != nil {
		log.Warn("could not notify systemd", "error", err)
	}
}
