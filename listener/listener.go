package listener

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

// A call is answered within 15 s of a failure: it waits either for a link to
// report its silence, or for retryAge and then dialTimeout.
const (
	dialTimeout  = 10 * time.Second
	retryAge     = 2 * time.Second // a younger call outlives its link, once
	pingInterval = time.Second
	linger       = time.Second
	minBackOff   = 50 * time.Millisecond
	maxBackOff   = 3 * time.Second
)

var (
	errIdle    = errors.New("no channel is held")
	errMoved   = errors.New("the primary has moved")
	errStopped = wire.Errorf("57P01", "cannot listen: the server is shutting down")
)

// Handler consumes the stream. Its methods are called from Run's goroutine.
type Handler interface {
	Sink
	// Gap says that notifications are missing from here on.
	Gap(cause error)
	// Restored ends a gap: every channel that is held is heard again.
	Restored()
}

// Sink is the part of a Handler that a Link feeds.
type Sink interface {
	// Notification gets a whole, well-formed NotificationResponse, which is valid
	// during the call. While it blocks, nothing is read and no call is answered.
	Notification(frame []byte)
	// Flush is called before the link waits for more.
	Flush()
}

// Link is one unbroken connection to a source of notifications.
type Link interface {
	// Send starts a round, which takes effect as a whole or not at all. It is not
	// called again until Receive has returned the reply.
	Send(listen, unlisten []string) error
	// Receive feeds sink until a round's reply arrives; refusal is nil if the round
	// took effect. It fails if the source has been silent for about ten seconds.
	Receive(sink Sink) (refusal, err error)
	// Close interrupts Send and Receive.
	Close()
}

// Dialer opens a Link, which outlives ctx.
type Dialer func(ctx context.Context) (Link, error)

// Listener shares a Link among callers. Its methods are safe from any goroutine,
// never block (but for Run) and never call a callback before they return.
type Listener struct {
	dial    Dialer
	handler Handler
	work    chan struct{} // signals that there may be a round to send
	broken  bool          // the handler is owed Restored; Run's goroutine only

	mu      sync.Mutex
	ledger  ledger
	hangUp  context.CancelCauseFunc // ends the current link; nil without one
	stopped bool
	// outage is why the last attempt to end a gap failed, if it was slow to.
	outage error
}

// New returns a Listener that does nothing until Run is called.
func New(dial Dialer, handler Handler) *Listener {
	return &Listener{dial: dial, handler: handler, work: make(chan struct{}, 1), ledger: newLedger()}
}

// Listen takes one reference to each channel, or none if it fails. It calls done
// once, behind every notification that was committed before the call and ahead of
// any that the references bring. Without channels it is only that barrier. The
// error holds a *pgconn.PgError. The caller must leave channels unchanged.
func (l *Listener) Listen(channels []string, done func(error)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		go done(errStopped)
		return
	}
	if len(channels) == 0 && l.outage != nil && len(l.ledger.queue) == 0 && len(l.ledger.held) > 0 {
		// Or each query of a client that stayed through the gap would wait for a dial to time out.
		go done(l.outage)
		return
	}
	l.ledger.queue = append(l.ledger.queue, request{channels: channels, done: done, made: time.Now()})
	if l.ledger.sent == nil {
		l.signal()
	}
}

// Unlisten gives back one reference to each channel.
func (l *Listener) Unlisten(channels []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ledger.release(channels) {
		l.signal()
	}
}

// Reconnect replaces the link, at the price of a gap. It is for when the primary
// has moved and the old one still answers.
func (l *Listener) Reconnect() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hangUp != nil {
		l.hangUp(errMoved)
	}
}

// Connected reports whether a link is open and hears every channel that is held.
func (l *Listener) Connected() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ledger.whole()
}

// Run serves until ctx ends. Calls that are then unanswered, and later ones, fail.
func (l *Listener) Run(ctx context.Context) {
	defer l.stop()
	backOff := minBackOff
	for l.awaitWork(ctx) {
		began := time.Now()
		served, err := l.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		lasted := time.Since(began) > linger
		l.reportFailure(err, served, lasted)
		if served && lasted {
			backOff = minBackOff
			continue
		}
		l.rest(ctx, backOff)
		backOff = min(2*backOff, maxBackOff)
	}
}

func (l *Listener) signal() {
	select {
	case l.work <- struct{}{}:
	default:
	}
}

func (l *Listener) awaitWork(ctx context.Context) bool {
	for ctx.Err() == nil {
		l.mu.Lock()
		needed := l.ledger.inUse()
		l.mu.Unlock()
		if needed {
			return true
		}
		select {
		case <-l.work:
		case <-ctx.Done():
		}
	}
	return false
}

// rest waits between attempts. A caller cuts it short, so that it learns at
// once whether the source is back.
func (l *Listener) rest(ctx context.Context, backOff time.Duration) {
	select {
	case <-time.After(minBackOff):
	case <-ctx.Done():
	}
	over := time.After(backOff/2 + rand.N(backOff/2) - minBackOff)
	for {
		l.mu.Lock()
		wanted := len(l.ledger.queue) > 0
		l.mu.Unlock()
		if wanted {
			return
		}
		select {
		case <-l.work:
		case <-over:
			return
		case <-ctx.Done():
			return
		}
	}
}

// serve runs one link from dial to close.
func (l *Listener) serve(ctx context.Context) (served bool, err error) {
	ctx, hangUp := context.WithCancelCause(ctx)
	defer hangUp(nil)
	l.mu.Lock()
	l.hangUp = hangUp
	l.mu.Unlock()

	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	link, err := l.dial(dialCtx)
	cancel()
	if err == nil {
		l.mu.Lock()
		l.outage = nil
		l.mu.Unlock()
		var helpers sync.WaitGroup
		helpers.Go(func() { hangUp(l.write(ctx, link)) })
		helpers.Go(func() { <-ctx.Done(); link.Close() })
		hangUp(l.read(link))
		helpers.Wait()
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.hangUp = nil
	served = l.ledger.served
	l.ledger.disconnect()
	return served, err
}

func (l *Listener) write(ctx context.Context, link Link) error {
	tick := time.NewTicker(pingInterval)
	defer tick.Stop()
	for ping := false; ; {
		l.mu.Lock()
		if ctx.Err() != nil { // calls made since Reconnect are for the next link
			l.mu.Unlock()
			return nil
		}
		idle := ping && !l.ledger.inUse() && time.Since(l.ledger.lastUsed) >= linger
		next := l.ledger.startRound(ping)
		l.mu.Unlock()
		if idle {
			return errIdle
		}
		if next != nil {
			if err := link.Send(next.listen, next.unlisten); err != nil {
				return err
			}
		}
		select {
		case <-l.work:
			ping = false
		case <-tick.C:
			ping = true
		case <-ctx.Done():
			return nil
		}
	}
}

func (l *Listener) read(link Link) error {
	for {
		refusal, err := link.Receive(l.handler)
		if err != nil {
			return err
		}
		l.mu.Lock()
		answered, err := l.ledger.finishRound(refusal)
		if l.ledger.hasWork() {
			l.signal()
		}
		whole := l.ledger.whole()
		l.mu.Unlock()
		if err != nil {
			return err
		}
		if l.broken && whole {
			l.broken = false
			l.handler.Restored()
		}
		for _, request := range answered {
			request.done(refusal)
		}
	}
}

// reportFailure tells the handler and the callers that a link has ended or could not be had.
func (l *Listener) reportFailure(cause error, served, lasted bool) {
	if errors.Is(cause, errIdle) {
		return
	}
	answer := cause
	if _, hasCode := errors.AsType[*pgconn.PgError](cause); !hasCode {
		answer = wire.Errorf("08006", "cannot listen for notifications: %v", cause)
	}
	l.mu.Lock()
	if l.outage = nil; l.broken && !served && lasted {
		l.outage = answer
	}
	gap := len(l.ledger.held) > 0 && (!l.broken || served) // a link that was not yet whole may have had new callers
	failed := l.ledger.expire(served || errors.Is(cause, errMoved))
	l.mu.Unlock()
	if gap {
		l.broken = true
		l.handler.Gap(cause)
	}
	for _, request := range failed {
		request.done(answer)
	}
}

func (l *Listener) stop() {
	l.mu.Lock()
	l.stopped = true
	failed := l.ledger.expire(false)
	l.mu.Unlock()
	for _, request := range failed {
		request.done(errStopped)
	}
}
