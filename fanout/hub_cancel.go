package fanout

import (
	"bytes"
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/wire"
)

const (
	cancelTimeout = 5 * time.Second
	// maxOffers bounds the unanswered cancel keys per gateway.
	maxOffers = 1024
	// maxKeySize is a process id and the longest secret of protocol 3.2.
	maxKeySize = 4 + 256
	// instanceHeader tells a gateway's calls from others', so that it is not offered its own keys.
	instanceHeader = "pgherald-instance"
)

// SignalFunc acts on the client that has a process id, if it finds one, and returns the role that it logged in as.
type SignalFunc func(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool)

// answer calls f, which may be nil, for a request from another process.
func (f SignalFunc) answer(ctx context.Context, request *pgheraldv1.SignalRequest) (role string, found bool) {
	if f == nil || request.GetSignal() > uint32(wire.SignalTerminate) {
		return "", false
	}
	return f(ctx, request.GetProcessId(), wire.Signal(request.GetSignal()))
}

// cancelExchange offers each cancel key and each signal to every gateway. Neither
// says where its client is, and both are rare.
type cancelExchange struct {
	mu       sync.Mutex // also guards the watchers
	watchers map[*watcher]struct{}
	offers   uint64
}

type watcher struct {
	instance string
	outgoing chan *pgheraldv1.WatchCancelsResponse
	pending  map[uint64]chan<- offerResult
}

// offerResult is a gateway's answer to an offer. Only a signal's has a role.
type offerResult struct {
	found bool
	role  string
}

// ForwardCancel offers the gateways a cancel key that no client of this process
// has. It returns true once one of them has passed the request to Postgres.
func (h *Hub) ForwardCancel(ctx context.Context, key []byte) bool {
	for _, c := range h.clusters { // a key does not tell its cluster
		if c.cancels.offerKey(ctx, key, "") {
			return true
		}
	}
	return false
}

// ForwardSignal returns the SignalFunc for the gateways' clients of a cluster. The default one has no name.
func (h *Hub) ForwardSignal(cluster string) SignalFunc {
	return func(ctx context.Context, processID uint32, signal wire.Signal) (role string, found bool) {
		return h.clusters[cluster].cancels.offerSignal(ctx, &pgheraldv1.SignalRequest{ProcessId: processID, Signal: uint32(signal)}, "")
	}
}

func (h hubService) Signal(ctx context.Context, request *pgheraldv1.SignalRequest) (*pgheraldv1.SignalResponse, error) {
	if request.GetSignal() > uint32(wire.SignalTerminate) {
		return nil, status.Errorf(codes.InvalidArgument, "there is no signal %d", request.GetSignal())
	}
	c, err := h.clusterOf(ctx)
	if err != nil {
		return nil, err
	}
	role, found := c.Signal.answer(ctx, request)
	if !found {
		role, found = c.cancels.offerSignal(ctx, request, instanceOf(ctx))
	}
	return &pgheraldv1.SignalResponse{Found: found, Role: []byte(role)}, nil
}

func (h hubService) Cancel(ctx context.Context, request *pgheraldv1.CancelRequest) (*pgheraldv1.CancelResponse, error) {
	key := request.GetKey()
	if len(key) <= 4 || len(key) > maxKeySize {
		return nil, status.Errorf(codes.InvalidArgument, "a cancel key has 5 to %d bytes, not %d", maxKeySize, len(key))
	}
	c, err := h.clusterOf(ctx)
	if err != nil {
		return nil, err
	}
	found := h.options.Cancel != nil && h.options.Cancel(ctx, key) || c.cancels.offerKey(ctx, key, instanceOf(ctx))
	return &pgheraldv1.CancelResponse{Found: found}, nil
}

func (h hubService) WatchCancels(stream pgheraldv1.Hub_WatchCancelsServer) error {
	c, err := h.clusterOf(stream.Context())
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	w := c.cancels.join(instanceOf(ctx))
	defer c.cancels.leave(w)
	h.helpers.Go(func() { end(w.send(ctx, stream)) })
	h.helpers.Go(func() {
		for ctx.Err() == nil {
			answer, err := stream.Recv()
			if err != nil {
				end(err)
				return
			}
			c.cancels.answer(w, answer.GetOffer(), offerResult{found: answer.GetFound(), role: string(answer.GetRole())})
		}
	})
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-h.stopping:
		return errHubStopping
	}
}

func instanceOf(ctx context.Context) string { return headerOf(ctx, instanceHeader) }

func (w *watcher) send(ctx context.Context, stream pgheraldv1.Hub_WatchCancelsServer) error {
	heartbeat := time.NewTicker(heartbeatInterval)
	defer heartbeat.Stop()
	for next := (&pgheraldv1.WatchCancelsResponse{}); ; {
		if err := stream.Send(next); err != nil {
			return err
		}
		select {
		case next = <-w.outgoing:
		case <-heartbeat.C:
			next = &pgheraldv1.WatchCancelsResponse{}
		case <-ctx.Done():
			return nil
		}
	}
}

func (x *cancelExchange) join(instance string) *watcher {
	w := &watcher{
		instance: instance, pending: map[uint64]chan<- offerResult{},
		outgoing: make(chan *pgheraldv1.WatchCancelsResponse, maxOffers),
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.watchers[w] = struct{}{}
	return w
}

func (x *cancelExchange) leave(w *watcher) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.watchers, w)
	for _, answers := range w.pending {
		answers <- offerResult{}
	}
	clear(w.pending)
}

func (x *cancelExchange) answer(w *watcher, offer uint64, result offerResult) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if answers := w.pending[offer]; answers != nil {
		delete(w.pending, offer)
		answers <- result
	}
}

func (x *cancelExchange) offerKey(ctx context.Context, key []byte, origin string) bool {
	return x.offer(ctx, &pgheraldv1.WatchCancelsResponse{Key: bytes.Clone(key)}, origin).found
}

func (x *cancelExchange) offerSignal(ctx context.Context, request *pgheraldv1.SignalRequest, origin string) (role string, found bool) {
	// A copy, so that fields which this hub does not know are not passed on.
	known := &pgheraldv1.SignalRequest{ProcessId: request.GetProcessId(), Signal: request.GetSignal()}
	result := x.offer(ctx, &pgheraldv1.WatchCancelsResponse{Signal: known}, origin)
	return result.role, result.found
}

// offer numbers the offer, and sends it to every gateway but its origin.
func (x *cancelExchange) offer(ctx context.Context, offer *pgheraldv1.WatchCancelsResponse, origin string) offerResult {
	x.mu.Lock()
	x.offers++
	offer.Offer = x.offers
	answers := make(chan offerResult, len(x.watchers)) // Room for all, so that answering never blocks.
	var asked []*watcher
	for w := range x.watchers {
		if (origin == "" || w.instance != origin) && len(w.pending) < maxOffers && len(w.outgoing) < maxOffers {
			w.outgoing <- offer
			w.pending[offer.GetOffer()] = answers
			asked = append(asked, w)
		}
	}
	x.mu.Unlock()
	defer func() {
		for _, w := range asked {
			x.answer(w, offer.GetOffer(), offerResult{})
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, cancelTimeout)
	defer cancel()
	for range asked {
		select {
		case result := <-answers:
			if result.found {
				return result
			}
		case <-ctx.Done():
			return offerResult{}
		}
	}
	return offerResult{}
}
