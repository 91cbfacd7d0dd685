package fanout

import (
	"bytes"
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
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

// cancelExchange offers each cancel key to every gateway. A key says nothing of
// where its client is, and cancels are rare.
type cancelExchange struct {
	mu       sync.Mutex // also guards the watchers
	watchers map[*watcher]struct{}
	offers   uint64
}

type watcher struct {
	instance string
	outgoing chan *pgheraldv1.WatchCancelsResponse
	pending  map[uint64]chan<- bool
}

// ForwardCancel offers the gateways a cancel key that no client of this process
// has. It returns true once one of them has passed the request to Postgres.
func (h *Hub) ForwardCancel(ctx context.Context, key []byte) bool {
	return h.cancels.offer(ctx, key, "")
}

func (h hubService) Cancel(ctx context.Context, request *pgheraldv1.CancelRequest) (*pgheraldv1.CancelResponse, error) {
	key := request.GetKey()
	if len(key) <= 4 || len(key) > maxKeySize {
		return nil, status.Errorf(codes.InvalidArgument, "a cancel key has 5 to %d bytes, not %d", maxKeySize, len(key))
	}
	found := h.options.Cancel != nil && h.options.Cancel(ctx, key) || h.cancels.offer(ctx, key, instanceOf(ctx))
	return &pgheraldv1.CancelResponse{Found: found}, nil
}

func (h hubService) WatchCancels(stream pgheraldv1.Hub_WatchCancelsServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	w := h.cancels.join(instanceOf(ctx))
	defer h.cancels.leave(w)
	h.helpers.Go(func() { end(w.send(ctx, stream)) })
	h.helpers.Go(func() {
		for ctx.Err() == nil {
			answer, err := stream.Recv()
			if err != nil {
				end(err)
				return
			}
			h.cancels.answer(w, answer.GetOffer(), answer.GetFound())
		}
	})
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-h.stopping:
		return errHubStopping
	}
}

func instanceOf(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, instanceHeader); len(values) > 0 {
		return values[0]
	}
	return ""
}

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
		instance: instance, pending: map[uint64]chan<- bool{},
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
		answers <- false
	}
	clear(w.pending)
}

func (x *cancelExchange) answer(w *watcher, offer uint64, found bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if answers := w.pending[offer]; answers != nil {
		delete(w.pending, offer)
		answers <- found
	}
}

func (x *cancelExchange) offer(ctx context.Context, key []byte, origin string) bool {
	x.mu.Lock()
	x.offers++
	offer := &pgheraldv1.WatchCancelsResponse{Offer: x.offers, Key: bytes.Clone(key)}
	answers := make(chan bool, len(x.watchers)) // Room for all, so that answering never blocks.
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
			x.answer(w, offer.GetOffer(), false)
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, cancelTimeout)
	defer cancel()
	for range asked {
		select {
		case found := <-answers:
			if found {
				return true
			}
		case <-ctx.Done():
			return false
		}
	}
	return false
}
