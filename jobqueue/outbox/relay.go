package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrGap is wrapped by the error of a relay that stopped because rows may have
// been inserted without its seeing them. [Drop] lets it begin anew.
var ErrGap = errors.New("events may have been skipped")

// errFenced ends a process's lead when it finds that another has taken over.
var errFenced = errors.New("another process has moved the checkpoint")

// refusal is a fault of the set-up, with its fix. It is final while a relay
// starts. Later it is waited out, since the set-up was right once.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

func refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

// pacing holds a relay's intervals, which tests shorten.
type pacing struct {
	standby    time.Duration // between tries for the lead
	heartbeat  time.Duration // between a leader's checks of its connection and its source
	silence    time.Duration // after which Postgres ends the sessions of a leader that has frozen
	idleStore  time.Duration // between checkpoints that only pass other tables' WAL
	poll       time.Duration // between polls that no notification asked for
	watch      time.Duration // between looks at the slot of a relay that has stopped
	maxBackoff time.Duration
}

var defaultPacing = pacing{
	standby: 500 * time.Millisecond, heartbeat: 2 * time.Second, silence: 30 * time.Second,
	idleStore: 10 * time.Second, poll: 5 * time.Second, watch: 10 * time.Second, maxBackoff: 5 * time.Second,
}

// Relay follows one table.
type Relay struct {
	settings *settings
	upstream *pgx.ConnConfig
	log      *slog.Logger
	pacing   pacing
	status   status

	// These belong to Run and its sessions, which do not overlap.
	started     bool // the set-up has been found right
	established bool // the relay's row has been seen, so its absence is a gap
	warnedAt    time.Time
}

// New checks config and returns a relay that has not connected yet. Upstream must
// come from [pgx.ParseConfig] and lead to Postgres itself, not to a pooler.
// A nil log means [slog.Default].
func New(upstream *pgx.ConnConfig, config Config, log *slog.Logger) (*Relay, error) {
	settings, err := config.resolve()
	if err != nil {
		return nil, fmt.Errorf("relay: %w", err)
	}
	r := &Relay{
		settings: settings,
		upstream: connConfig(upstream, settings.Database, settings.Name),
		log:      cmp.Or(log, slog.Default()).With("relay", settings.Name),
		pacing:   defaultPacing,
	}
	r.status.Stats = Stats{
		Name: settings.Name, Database: cmp.Or(r.upstream.Database, r.upstream.User), Table: settings.Table,
		Mode: settings.Mode, Destination: settings.destination(), State: stateStarting,
	}
	return r, nil
}

// Run relays until ctx ends, and then returns nil. It waits out failures of
// Postgres and of the destination. It returns an error if the set-up is wrong at
// the start, or one that wraps [ErrGap]. Calls must not overlap.
func (r *Relay) Run(ctx context.Context) error {
	wait := backoff{limit: r.pacing.maxBackoff}
	for {
		began := time.Now()
		err := r.runSession(ctx)
		if ctx.Err() != nil {
			break
		}
		if errors.Is(err, ErrGap) || (!r.started && isRefusal(err)) {
			if r.Stats().RetainedWALBytes > 0 {
				r.log.Warn("the replication slot retains all WAL until the relay runs again or `pgherald relay drop` removes it")
			}
			if !errors.Is(err, ErrGap) {
				err = r.withOtherFaults(ctx, err)
			}
			r.status.enter(stateStopped, err)
			return fmt.Errorf("relay %s in database %q: %w", r.settings.Name, r.Stats().Database, err)
		}
		if time.Since(began) > wait.limit {
			wait.last = 0
		}
		if r.waitAfter(ctx, err, &wait) != nil {
			break
		}
	}
	r.status.enter(stateStopped, nil)
	return nil
}

func isRefusal(err error) bool {
	code := sqlState(err)
	return errors.As(err, new(refusal)) || code == insufficientPrivilege || code == invalidCatalogName ||
		code == invalidSchemaName || sqlClass(err) == invalidAuthorizationClass
}

func (r *Relay) gap(format string, args ...any) error {
	return fmt.Errorf("%w: %s. Find out what is missing, run `pgherald relay drop --name %s`, "+
		"and start again, with --backfill to relay the whole table once more",
		ErrGap, fmt.Sprintf(format, args...), r.settings.Name)
}

type backoff struct{ last, limit time.Duration }

func (r *Relay) waitAfter(ctx context.Context, cause error, wait *backoff) error {
	wait.last = min(max(2*wait.last, 50*time.Millisecond), wait.limit)
	r.status.enter(stateWaiting, cause)
	r.log.Warn("relay is waiting to try again", "error", cause, "in", wait.last)
	return sleep(ctx, wait.last)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

const (
	invalidAuthorizationClass  = "28"
	invalidCatalogName         = "3D000"
	invalidSchemaName          = "3F000"
	insufficientPrivilege      = "42501"
	configurationLimitExceeded = "53400"
	objectInUse                = "55006"
	lockNotAvailable           = "55P03"
)

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

func sqlClass(err error) string {
	code := sqlState(err)
	return code[:min(2, len(code))]
}
