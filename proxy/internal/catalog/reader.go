package catalog

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// interval and overdue together are how old a complete view can be.
	interval = 400 * time.Millisecond
	overdue  = 500 * time.Millisecond
	// patience is how long Await waits for a read, and readTimeout when its connection is taken for dead.
	patience    = 3 * time.Second
	readTimeout = 30 * time.Second
	// idleReads is how many intervals without a query make the reader rest.
	idleReads = 12
)

// Options say how a Reader gets at its database.
type Options struct {
	Connect func(context.Context) (*pgconn.PgConn, error)
	Log     *slog.Logger
	// Go runs the reader while it is needed, with a context whose end stops it.
	Go func(func(context.Context))
}

// Reader keeps the view of one database. The zero value has an empty one, and stays unsure.
type Reader struct {
	options     Options
	view        atomic.Pointer[View] // stored with mu held
	used        atomic.Bool
	alterations atomic.Uint64
	wake        chan struct{}

	mu          sync.Mutex         // guards the rest
	stop        context.CancelFunc // set while it runs
	asked       uint64             // counts the demands for a read that has yet to begin
	askedFull   uint64             // the latest of them for more than the types
	invalidated uint64             // the latest of them that DDL has made
	waiters     []waiter
	failing     bool

	// These belong to the goroutine that runs.
	mirror   mirror
	answered uint64 // the latest demand that a full read has met
}

type waiter struct {
	asked uint64
	timer *time.Timer // calls done, unless it is stopped
	done  func()
}

// NewReader returns a reader that rests.
func NewReader(options Options) *Reader {
	r := &Reader{options: options, wake: make(chan struct{}, 1)}
	r.view.Store(&View{State: Resting})
	return r
}

// Fixed returns a reader of no database, which has this view until Invalidate.
func Fixed(view View) *Reader {
	r := &Reader{}
	r.view.Store(&view)
	return r
}

var noView View

// View returns the latest view, and keeps the reader from resting.
func (r *Reader) View() *View {
	if !r.used.Load() {
		r.used.Store(true)
	}
	return r.Peek()
}

// Peek is View for a report.
func (r *Reader) Peek() *View {
	if view := r.view.Load(); view != nil {
		return view
	}
	return &noView
}

// Alter counts DDL that may have left a backend with a stale plan.
func (r *Reader) Alter() { r.alterations.Add(1) }

// Alterations returns that count.
func (r *Reader) Alterations() uint64 { return r.alterations.Load() }

// Invalidate tells of DDL that has committed: the view is unsure until a read that begins after now has ended.
func (r *Reader) Invalidate() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.demote(Complete)
	r.demand()
	r.askedFull, r.invalidated = r.asked, r.asked
}

// Await calls done, on another goroutine, once the view is as new as this call and that of
// Invalidate before it. If that takes too long it calls done with a view that is unsure.
func (r *Reader) Await(done func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wait(done)
	r.askedFull = r.asked
}

// AwaitTypes is Await for a caller that needs only TypesVersion, DeclaresTypes and PathMatters to be as new as the call.
// While no function has changed that takes one query, which all who wait share.
func (r *Reader) AwaitTypes(done func()) {
	r.used.Store(true)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wait(done)
}

func (r *Reader) wait(done func()) {
	r.demand()
	r.waiters = append(r.waiters, waiter{r.asked, time.AfterFunc(patience, func() {
		r.mu.Lock()
		r.demote(Resting)
		r.mu.Unlock()
		done()
	}), done})
}

// Rest closes the connection, if there is one, until the view is needed again.
func (r *Reader) Rest() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stop != nil && len(r.waiters) == 0 {
		r.stop()
	}
}

func (r *Reader) demote(from State) {
	if view := r.Peek(); view.State == from {
		r.setState(Unsure)
	}
}

func (r *Reader) setState(state State) {
	view := *r.Peek()
	view.State = state
	r.view.Store(&view)
}

func (r *Reader) demand() {
	r.asked++
	select {
	case r.wake <- struct{}{}:
	default:
	}
	if r.stop == nil && r.options.Go != nil {
		r.stop = func() {}
		r.options.Go(r.run)
	}
}

// run reads until nobody has used the view for a while, and again if somebody has begun to wait meanwhile.
func (r *Reader) run(life context.Context) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for again := true; again; again = len(r.waiters) > 0 && life.Err() == nil {
		var ctx context.Context
		ctx, r.stop = context.WithCancel(life)
		r.mu.Unlock()
		r.poll(ctx)
		r.mu.Lock()
		r.stop()
		r.setState(Resting)
	}
	r.stop = nil
}

func (r *Reader) poll(ctx context.Context) {
	defer r.mirror.conn.close()
	for idle := 0; idle < idleReads; idle++ {
		r.refresh(ctx)
		r.pause(ctx)
		if ctx.Err() != nil {
			return
		}
		if r.used.Swap(false) {
			idle = 0
		}
	}
}

// pause serves those who wait for the types alone, until a full read is due.
func (r *Reader) pause(ctx context.Context) {
	due := time.Now().Add(interval)
	timer := time.NewTimer(interval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
			return
		case <-r.wake:
		}
		if time.Now().After(due) || !r.confirmTypes(ctx, due) {
			return
		}
	}
}

// confirmTypes serves the waiters if they need only the types and those have not changed, and reports whether it did.
func (r *Reader) confirmTypes(ctx context.Context, due time.Time) bool {
	asked, needsFull := r.takeDemands()
	if needsFull {
		return false
	}
	finish := r.demoteAfter(time.Until(due) + overdue)
	same := r.mirror.hasSameTypes(ctx)
	finish()
	if same {
		r.serve(asked)
	}
	return same
}

// takeDemands returns the latest demand, which a read that begins now will meet, and whether that must be a full read.
func (r *Reader) takeDemands() (asked uint64, needsFull bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.wake:
	default:
	}
	return r.asked, r.askedFull > r.answered
}

func (r *Reader) refresh(ctx context.Context) {
	asked, _ := r.takeDemands()
	finish := r.demoteAfter(overdue)
	found, err := r.mirror.read(ctx, r.options.Connect)
	finish()
	if ctx.Err() != nil {
		return
	}
	r.answered = asked
	r.publish(found, err, asked)
	r.serve(asked)
}

// demoteAfter makes a complete view unsure unless finish is called in time.
func (r *Reader) demoteAfter(limit time.Duration) (finish func()) {
	finished := false
	timer := time.AfterFunc(limit, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !finished {
			r.demote(Complete)
		}
	})
	return func() {
		timer.Stop()
		r.mu.Lock()
		defer r.mu.Unlock()
		finished = true
	}
}

// serve ends the wait of those who began it no later than the given demand.
func (r *Reader) serve(asked uint64) {
	r.mu.Lock()
	var served []waiter
	for len(r.waiters) > 0 && r.waiters[0].asked <= asked {
		served, r.waiters = append(served, r.waiters[0]), r.waiters[1:]
	}
	r.mu.Unlock()
	for _, w := range served {
		if w.timer.Stop() {
			w.done()
		}
	}
}

func (r *Reader) publish(view View, err error, asked uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.Peek()
	view.Edition = old.Edition
	switch {
	case view.Functions == nil:
		view.Functions = old.Functions
	case old.Edition == 0, !reflect.DeepEqual(view.Functions, old.Functions):
		view.Edition++
	}
	view.Untraceable = view.Functions[unnamedCode] != nil
	view.State = Complete
	if err != nil || asked < r.invalidated {
		view.State = Unsure
	}
	r.view.Store(&view)
	if view.HasInterpreter && !old.HasInterpreter {
		r.options.Log.Info("a language with global variables is installed; under the strict isolation, " +
			"a backend that has run it or computed SQL is replaced for the next client, which is slow where that is frequent")
	}
	refusal, _ := errors.AsType[*pgconn.PgError](err)
	switch dropped := refusal != nil && refusal.Code == "3D000"; {
	case err != nil && !r.failing && !dropped:
		r.options.Log.Warn("cannot tell which functions change a session; a client may lose what a function has set for it", "error", err)
	case err == nil && r.failing:
		r.options.Log.Info("the functions that change a session are known again")
	}
	r.failing = err != nil
}
