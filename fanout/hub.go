package fanout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
)

const (
	heartbeatInterval = time.Second
	// windowSize is fixed, because gRPC's own estimate costs a ping per message.
	windowSize     = 4 << 20
	maxMessageSize = 128 << 20 // a round with maxSessionChannels
	maxStreams     = 20000
	// stopPatience is how long peers get to learn that the hub stops.
	stopPatience = time.Second
)

var errHubStopping = status.Error(codes.Unavailable, "the hub is shutting down")

// HubOptions configure a Hub.
type HubOptions struct {
	// TLS encrypts the connections, and with RequireAndVerifyClientCert also guards them.
	TLS *tls.Config
	// Token, if set, must come with every call but the health service's Check, as "authorization: Bearer TOKEN".
	Token string
	// ReplayBytes bounds what is kept for a gateway until it acknowledges it, per
	// database. All gateways together get four times as much. Default 64 MiB.
	ReplayBytes int
	// Cancel gets the cancel keys that gateways did not know, and reports whether it knew one.
	Cancel func(ctx context.Context, key []byte) bool
	// Signal gets the signals for process ids that gateways did not know.
	Signal SignalFunc
	// Cluster, if set, is told to gateways, which refuse a hub on another than their own.
	Cluster Cluster
	// Others are the clusters beside the default one, by the names that gateways give in UplinkOptions.ClusterName.
	Others map[string]HubCluster
	// Healthy, if set, gives the verdict of health checks. It must do no I/O.
	Healthy func() bool
}

// Hub serves a Router's notifications over gRPC, to gateways and to other services.
type Hub struct {
	router   *Router
	options  HubOptions
	clusters map[string]*hubCluster
	buffered atomic.Int64 // bytes in the replay buffers
	streams  atomic.Int64
	stopping chan struct{}
	// helpers are goroutines that may block on a stream until its handler has returned.
	helpers sync.WaitGroup

	mu       sync.Mutex // taken after a session's
	sessions map[string]*session
}

// NewHub returns a Hub that does nothing until Run is called.
func NewHub(router *Router, options HubOptions) *Hub {
	options.ReplayBytes = cmp.Or(options.ReplayBytes, 64<<20)
	h := &Hub{
		router: router, options: options, clusters: map[string]*hubCluster{},
		stopping: make(chan struct{}), sessions: map[string]*session{},
	}
	h.addCluster("", HubCluster{Router: router, Signal: options.Signal, Cluster: options.Cluster})
	for name, parts := range options.Others {
		h.addCluster(name, parts)
	}
	return h
}

// CheckAddr says whether Run would refuse a socket on addr. Since a hub reads the
// notifications of every database, other machines may reach it only if it is guarded.
func (h *Hub) CheckAddr(addr net.Addr) error {
	config := h.options.TLS
	guarded := config != nil && (h.options.Token != "" || config.ClientAuth == tls.RequireAndVerifyClientCert)
	if tcp, isTCP := addr.(*net.TCPAddr); isTCP && !tcp.IP.IsLoopback() && !guarded {
		return fmt.Errorf("a hub on %v, which is not a loopback address, needs TLS and either a token or client certificates", addr)
	}
	return nil
}

// Run serves until ctx ends, and closes the socket. It may be called once.
func (h *Hub) Run(ctx context.Context, socket net.Listener) error {
	if err := h.CheckAddr(socket.Addr()); err != nil {
		return errors.Join(err, socket.Close())
	}
	server := grpc.NewServer(h.serverOptions()...)
	pgheraldv1.RegisterHubServer(server, hubService{Hub: h})
	pgheraldv1.RegisterNotificationsServer(server, notificationsService{Hub: h})
	reflection.Register(server)
	checks := h.serveHealth(ctx, server)

	served := make(chan error, 1)
	h.helpers.Go(func() { served <- server.Serve(socket) })
	var err error
	select {
	case err = <-served:
	case <-ctx.Done():
	}

	checks.Shutdown()
	close(h.stopping)
	h.endSessions()
	impatient := time.AfterFunc(stopPatience, server.Stop)
	server.GracefulStop()
	impatient.Stop()
	h.endSessions() // Those that began meanwhile.
	h.helpers.Wait()
	return err
}

func (h *Hub) serverOptions() []grpc.ServerOption {
	options := []grpc.ServerOption{
		grpc.WaitForHandlers(true),
		grpc.ConnectionTimeout(5 * time.Second),
		grpc.MaxRecvMsgSize(maxMessageSize),
		grpc.StaticStreamWindowSize(windowSize), grpc.StaticConnWindowSize(windowSize),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 5 * time.Second, Timeout: 10 * time.Second}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.InTapHandle(h.admit),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, call *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			if call.FullMethod == healthv1.Health_Check_FullMethodName {
				return handle(service, stream) // it may have no token, and so is not told the cluster
			}
			defer h.streams.Add(-1)
			if h.streams.Add(1) > maxStreams {
				return status.Errorf(codes.ResourceExhausted, "the hub already serves %d streams", maxStreams)
			}
			if err := h.tellCluster(stream); err != nil {
				return err
			}
			return handle(service, stream)
		}),
	}
	transport := insecure.NewCredentials()
	if h.options.TLS != nil {
		transport = credentials.NewTLS(h.options.TLS)
	}
	return append(options, grpc.Creds(connCredentials{transport}), grpc.ForceServerCodecV2(newLendingCodec()))
}

// admit checks the token before any message of the call is read.
func (h *Hub) admit(ctx context.Context, call *tap.Info) (context.Context, error) {
	if call.FullMethodName == healthv1.Health_Check_FullMethodName || h.hasToken(call.Header.Get("authorization")) {
		return ctx, nil
	}
	return ctx, status.Error(codes.Unauthenticated, "the hub's token is missing or wrong")
}

func (h *Hub) hasToken(authorizations []string) bool {
	// Digests, so that the comparison does not give the length away.
	want := sha256.Sum256([]byte("Bearer " + h.options.Token))
	return h.options.Token == "" || slices.ContainsFunc(authorizations, func(offered string) bool {
		got := sha256.Sum256([]byte(offered))
		return subtle.ConstantTimeCompare(got[:], want[:]) == 1
	})
}

func (h *Hub) allSessions() []*session {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.sessions))
}

func (h *Hub) endSessions() {
	for _, s := range h.allSessions() {
		s.close(errors.New("the hub is shutting down"))
	}
}

// GatewayStats are the state of one gateway's session for one database.
type GatewayStats struct {
	Name, Addr, Database string
	Cluster              string // empty for the default one
	Connected            bool   // false while the hub waits for it to resume
	ConnectTime          time.Time
	Channels             int
	Notifications        uint64 // passed on to it
	BufferedBytes        int    // that it has yet to acknowledge
	Resumes              int
}

// Gateways lists the sessions, by name and database. A gateway has one only
// while its clients listen.
func (h *Hub) Gateways() []GatewayStats {
	var list []GatewayStats
	for _, s := range h.allSessions() {
		stats := s.stats()
		stats.Cluster = s.cluster.name
		list = append(list, stats)
	}
	slices.SortFunc(list, func(a, b GatewayStats) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Database, b.Database))
	})
	return list
}
