package fanout

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/listener"
	"github.com/pgherald/pgherald/wire"
)

const (
	// hubSilence is how long a stream may miss its heartbeats, or take to open.
	hubSilence    = 4 * time.Second
	watchInterval = 500 * time.Millisecond
	// otherClusterInterval is longer, since each look costs both sides a connection to Postgres.
	otherClusterInterval = 5 * time.Second
)

// UplinkOptions configure an Uplink.
type UplinkOptions struct {
	// Hubs are host:port addresses. One is used until it fails, then the next.
	Hubs []string
	// TLS is used for every hub. Without it, a loopback address is reached in the
	// clear, and any other over TLS with the system's authorities.
	TLS *tls.Config
	// Token is the hubs' token, if they have one.
	Token string
	// Name stands for this gateway in the hub's log and statistics.
	Name string
	// Cluster, if set, is that of the gateway's own Postgres. A hub on another is refused.
	Cluster Cluster
	// ClusterName is the hubs' name for that cluster, in printable ASCII, or empty for their default one.
	ClusterName string
	// Signal gets the signals for process ids that other processes did not know. It needs Run.
	Signal SignalFunc
	// Log gets a line when a hub is found or lost. Default slog.Default().
	Log *slog.Logger
}

// Uplink is a gateway's client of its hubs.
type Uplink struct {
	options  UplinkOptions
	instance string
	current  atomic.Int64 // index of the hub to try first
	// watched holds, for each hub, the connection on which it is heard; or nil.
	watched []atomic.Pointer[grpc.ClientConn]
}

// NewUplink checks the options. It does no I/O.
func NewUplink(options UplinkOptions) (*Uplink, error) {
	if len(options.Hubs) == 0 {
		return nil, errors.New("a gateway needs the address of a hub")
	}
	for _, addr := range options.Hubs {
		if host, port, err := net.SplitHostPort(addr); err != nil || host == "" || port == "" {
			return nil, fmt.Errorf("hub address %q is not host:port", addr)
		}
	}
	if strings.ContainsFunc(options.Token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, errors.New("the hub's token must be printable ASCII")
	}
	options.Log = cmp.Or(options.Log, slog.Default())
	options.Name = strings.ToValidUTF8(options.Name[:min(len(options.Name), maxNameSize)], "")
	return &Uplink{
		options: options, instance: rand.Text(),
		watched: make([]atomic.Pointer[grpc.ClientConn], len(options.Hubs)),
	}, nil
}

// Source is for the gateway's Router.
func (u *Uplink) Source() Source {
	return func(database string) listener.Dialer {
		return func(ctx context.Context) (listener.Link, error) { return u.dial(ctx, database) }
	}
}

// dial opens a session on the first hub that answers, trying those that are heard first.
func (u *Uplink) dial(ctx context.Context, database string) (listener.Link, error) {
	var heard, unheard []int
	for i, first := 0, int(u.current.Load()); i < len(u.watched); i++ {
		if hub := (first + i) % len(u.watched); u.watched[hub].Load() != nil {
			heard = append(heard, hub)
		} else {
			unheard = append(unheard, hub)
		}
	}
	var failures []string
	for _, hub := range append(heard, unheard...) {
		link := newHubLink(u, hub, database)
		err := link.open(ctx)
		if err == nil {
			u.current.Store(int64(hub))
			return link, nil
		}
		link.Close()
		failures = append(failures, u.options.Hubs[hub]+": "+status.Convert(err).Message())
		if ctx.Err() != nil {
			break
		}
		u.passOver(hub)
	}
	return nil, hubError{fmt.Errorf("no hub can be used: %s", strings.Join(failures, "; "))}
}

// passOver makes the next dial start behind a hub that has failed.
func (u *Uplink) passOver(hub int) {
	u.current.CompareAndSwap(int64(hub), int64((hub+1)%len(u.watched)))
}

// connect returns a connection for one stream. A shared one could be half open
// when a stream is resumed, and would make databases wait for each other.
func (u *Uplink) connect(hub int) (*grpc.ClientConn, error) {
	addr, transport := u.options.Hubs[hub], insecure.NewCredentials()
	if u.options.TLS != nil || !isLoopback(addr) {
		transport = credentials.NewTLS(u.options.TLS)
	}
	return grpc.NewClient("passthrough:///"+addr,
		grpc.WithTransportCredentials(transport), grpc.WithNoProxy(), grpc.WithDisableRetry(),
		grpc.WithStaticStreamWindowSize(windowSize), grpc.WithStaticConnWindowSize(windowSize))
}

func isLoopback(addr string) bool {
	host, _, _ := net.SplitHostPort(addr)
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.IsLoopback()
}

func (u *Uplink) withHeaders(ctx context.Context) context.Context {
	headers := metadata.Pairs(instanceHeader, u.instance)
	if u.options.ClusterName != "" {
		headers.Set(clusterNameHeader, u.options.ClusterName)
	}
	if u.options.Token != "" {
		headers.Set("authorization", "Bearer "+u.options.Token)
	}
	return metadata.NewOutgoingContext(ctx, headers)
}

// ForwardCancel passes on a cancel key that no client of this process has. It
// returns true once the key's owner has passed the request to Postgres.
func (u *Uplink) ForwardCancel(ctx context.Context, key []byte) bool {
	return u.askHubs(ctx, func(ctx context.Context, hub pgheraldv1.HubClient) bool {
		response, _ := hub.Cancel(ctx, &pgheraldv1.CancelRequest{Key: key})
		return response.GetFound()
	})
}

// ForwardSignal is a SignalFunc for the clients of the hubs and of their other gateways.
func (u *Uplink) ForwardSignal(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
	found = u.askHubs(ctx, func(ctx context.Context, hub pgheraldv1.HubClient) bool {
		response, _ := hub.Signal(ctx, &pgheraldv1.SignalRequest{ProcessId: processID, Signal: uint32(signal)})
		role = string(response.GetRole())
		return response.GetFound()
	})
	return role, found
}

// askHubs asks until a hub has found the client. A hub that fails, or lacks the call, has not found it.
func (u *Uplink) askHubs(ctx context.Context, ask func(context.Context, pgheraldv1.HubClient) (found bool)) bool {
	// One hub at a time: a second copy of the request could hit the client's next query.
	for hub := range u.watched {
		conn := u.watched[hub].Load()
		if conn == nil {
			continue
		}
		ctx, cancel := context.WithTimeout(u.withHeaders(ctx), cancelTimeout+time.Second)
		found := ask(ctx, pgheraldv1.NewHubClient(conn))
		cancel()
		if found {
			return true
		}
	}
	return false
}

// Reachable reports whether any hub is heard. It needs Run.
func (u *Uplink) Reachable() bool {
	for hub := range u.watched {
		if u.watched[hub].Load() != nil {
			return true
		}
	}
	return false
}

// Run stays in touch with every hub until ctx ends, and gives cancel the keys
// that other processes did not know. Cancel reports whether it knew one.
func (u *Uplink) Run(ctx context.Context, cancel func(ctx context.Context, key []byte) bool) error {
	var group sync.WaitGroup
	for hub, addr := range u.options.Hubs {
		group.Go(func() {
			for warned := false; ; {
				err := u.watch(ctx, hub, cancel)
				wasHeard := u.watched[hub].Swap(nil) != nil
				if ctx.Err() != nil {
					return
				}
				pause := watchInterval
				if errors.As(err, &otherCluster{}) {
					pause, warned = otherClusterInterval, false
				}
				if wasHeard || !warned {
					warned = true
					u.options.Log.Warn("hub cannot be used", "hub", addr, "error", status.Convert(err).Message())
				}
				select {
				case <-time.After(pause):
				case <-ctx.Done():
				}
			}
		})
	}
	group.Wait()
	return nil
}

func (u *Uplink) watch(ctx context.Context, hub int, cancel func(context.Context, []byte) bool) error {
	conn, err := u.connect(hub)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	var offers errgroup.Group
	offers.SetLimit(maxOffers)
	defer func() { _ = offers.Wait() }() // An answer fails only with its stream.
	streamCtx, dog := newWatchdog(u.withHeaders(ctx))
	defer dog.stop()

	stream, err := pgheraldv1.NewHubClient(conn).WatchCancels(u.options.Cluster.ask(streamCtx))
	if err != nil {
		return dog.explain(err)
	}
	var sending sync.Mutex
	for {
		offer, err := stream.Recv()
		if err != nil {
			return dog.explain(err)
		}
		dog.arm()
		if u.watched[hub].Load() == nil {
			if err := u.checkCluster(streamCtx, stream); err != nil {
				return err
			}
			u.watched[hub].Store(conn)
			u.options.Log.Info("hub reached", "hub", u.options.Hubs[hub])
		}
		if offer.GetOffer() == 0 {
			continue
		}
		offers.TryGo(func() error {
			var role string
			var found bool
			if request := offer.GetSignal(); request != nil {
				role, found = u.options.Signal.answer(streamCtx, request)
			} else {
				found = cancel(streamCtx, offer.GetKey())
			}
			sending.Lock()
			defer sending.Unlock()
			return stream.Send(&pgheraldv1.WatchCancelsRequest{Offer: offer.GetOffer(), Found: found, Role: []byte(role)})
		})
	}
}

var errHubSilent = errors.New("the hub does not answer")

// watchdog ends a context when it has been armed for hubSilence. It starts armed.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
}

func newWatchdog(ctx context.Context) (context.Context, *watchdog) {
	ctx, cancel := context.WithCancelCause(ctx)
	dog := &watchdog{ctx, cancel, time.AfterFunc(hubSilence, func() { cancel(errHubSilent) })}
	return ctx, dog
}

func (d *watchdog) arm()    { d.timer.Reset(hubSilence) }
func (d *watchdog) disarm() { d.timer.Stop() }

func (d *watchdog) stop() {
	d.disarm()
	d.cancel(nil)
}

// explain replaces an error that the watchdog has caused.
func (d *watchdog) explain(err error) error {
	if errors.Is(context.Cause(d.ctx), errHubSilent) {
		return errHubSilent
	}
	return err
}
