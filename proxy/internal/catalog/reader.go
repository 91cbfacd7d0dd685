// Package catalog knows which functions and relations of a database have
// effects on a session, and how sure that is.
//
// A function can do to a session whatever a statement can, and its call shows
// none of it. So one Reader for each database reads the sources of functions,
// on a service connection that no client's cancel, role or timeout can touch,
// and the scanner looks out for the names of those that have an effect.
//
// The list is an optimisation, and safety does not rest on it: while a View is
// not Complete, and after its Edition has changed, a backend is scrubbed before
// another client gets it. Reads run one at a time, so a view never replaces a
// newer one. A database that nobody queries is not read.
package catalog

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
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

// State is how far a View can be trusted.
type State uint8

const (
	// Unsure is a view that is unreadable, cut short, too old, or older than DDL that has passed.
	Unsure State = iota
	// Complete is one that is less than a second old.
	Complete
	// Resting is one that nobody has needed lately. Await brings it up to date.
	Resting
)

// View is an immutable list of the names whose use has an effect.
type View struct {
	State     State
	Functions sqlscan.Functions
	// Edition changes with Functions. It is 0 until the first read has succeeded.
	Edition uint64
	// PrivatePlans is set if a plan may hold a value of the session that made it, and so must not serve another client.
	PrivatePlans bool
	// Untraceable is set if a name with an effect can run without being named: through an operator,
	// a cast, a type or domain, an operator class or an event trigger on DDL. It changes the Edition.
	Untraceable bool
	// TypesVersion changes whenever a type that a PL/pgSQL function declares has changed. It is 0 until the first read.
	TypesVersion uint64
	// DeclaresTypes is set if a PL/pgSQL function declares %TYPE, %ROWTYPE, or a user's type or table.
	DeclaresTypes bool
	// PathMatters is set if search_path decides which type such a declaration means.
	PathMatters bool
	// SettingNames has up to 64 custom settings that functions and policies read, sorted and in lower case.
	SettingNames []string
	// extensions has the prefixes of the settings of the libraries that every backend loads.
	extensions []string
}

// IsPlaceholder reports whether a setting is known to be one of the application's own, whose value nothing checks.
func (v *View) IsPlaceholder(name string) bool {
	prefix, _, custom := strings.Cut(name, ".")
	return custom && v.Edition > 0 && !slices.Contains(v.extensions, prefix)
}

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
	invalidated uint64             // the latest of them that DDL has made
	waiters     []waiter
	failing     bool

	sources sources // belongs to the goroutine that runs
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
	r.invalidated = r.asked
}

// Await calls done, on another goroutine, once the view is as new as this call and that of
// Invalidate before it. If that takes too long it calls done with a view that is unsure.
func (r *Reader) Await(done func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.demand()
	r.waiters = append(r.waiters, waiter{r.asked, time.AfterFunc(patience, func() {
		r.mu.Lock()
		r.demote(Resting)
		r.mu.Unlock()
		done()
	}), done})
}

// AwaitTypes is Await for a caller that needs only TypesVersion, DeclaresTypes and PathMatters to be as new as the call.
func (r *Reader) AwaitTypes(done func()) { r.Await(done) }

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
	defer r.sources.close()
	for idle := 0; idle < idleReads; idle++ {
		r.refresh(ctx)
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		case <-time.After(interval):
		}
		if r.used.Swap(false) {
			idle = 0
		}
	}
}

func (r *Reader) refresh(ctx context.Context) {
	r.mu.Lock()
	asked, reading := r.asked, true
	select {
	case <-r.wake:
	default:
	}
	r.mu.Unlock()
	late := time.AfterFunc(overdue, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if reading {
			r.demote(Complete)
		}
	})
	defer late.Stop()
	functions, err := r.sources.read(ctx, r.options.Connect)

	r.mu.Lock()
	reading = false
	var served []waiter
	if ctx.Err() == nil {
		r.publish(functions, err, asked)
		for len(r.waiters) > 0 && r.waiters[0].asked <= asked {
			served, r.waiters = append(served, r.waiters[0]), r.waiters[1:]
		}
	}
	r.mu.Unlock()
	for _, w := range served {
		if w.timer.Stop() {
			w.done()
		}
	}
}

func (r *Reader) publish(functions sqlscan.Functions, err error, asked uint64) {
	view := *r.Peek()
	if functions != nil && (view.Edition == 0 || !reflect.DeepEqual(functions, view.Functions)) {
		view.Functions = functions
		view.Edition++
	}
	view.extensions, view.PrivatePlans = r.sources.extensions, r.sources.privatePlans
	if view.State = Complete; err != nil || asked < r.invalidated {
		view.State = Unsure
	}
	r.view.Store(&view)
	refusal, _ := errors.AsType[*pgconn.PgError](err)
	switch dropped := refusal != nil && refusal.Code == "3D000"; {
	case err != nil && !r.failing && !dropped:
		r.options.Log.Warn("cannot tell which functions change a session; backends are scrubbed between clients, "+
			"and a client may lose what a function has set for it", "error", err)
	case err == nil && r.failing:
		r.options.Log.Info("the functions that change a session are known again")
	}
	r.failing = err != nil
}
