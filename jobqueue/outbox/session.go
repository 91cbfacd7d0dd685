package outbox

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/jobqueue"
)

// session is a relay's life on one connection: it checks the set-up, waits for
// the lead, and relays until something fails. The advisory lock goes with it.
type session struct {
	*Relay

	mu   sync.Mutex // guards conn once the heartbeat runs
	conn *pgx.Conn

	database, role string // quoted
	slot           string
	table          table
	broker         *broker // nil when the destination is the job queue

	epoch      int64
	checkpoint position // as stored; belongs to the goroutine that delivers
	samples    int
}

func (r *Relay) runSession(ctx context.Context) error {
	conn, err := connect(ctx, r.upstream)
	if err != nil {
		return err
	}
	defer hangUp(conn.PgConn())
	s := &session{Relay: r, conn: conn}
	if err := s.use(ctx, s.identify); err != nil {
		return err
	}
	// A relay that is stuck is the one whose slot grows. The failure to report is the session's own.
	defer func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second) // the connection may be dead
		defer cancel()
		if !r.started || s.use(ctx, s.sample) != nil {
			_ = s.use(ctx, s.sampleSlot)
		}
	}(ctx)
	if err := s.use(ctx, s.checkSetUp); err != nil {
		return err
	}
	if r.settings.nats {
		s.broker = &broker{settings: r.settings}
		defer s.broker.close()
		// A broker that is merely down must not keep the relay from beginning to collect rows.
		if !r.started {
			if err := s.broker.open(ctx); isRefusal(err) {
				return err
			} else if err != nil {
				r.log.Warn("the broker cannot be reached yet", "error", err)
			}
		}
	}
	if err := s.awaitLead(ctx); err != nil {
		return err
	}
	if err := s.establish(ctx); err != nil {
		return err
	}
	if err := s.use(ctx, s.beginLead); err != nil {
		return err
	}
	r.started = true

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.heartbeat(ctx) })
	group.Go(func() error {
		if r.settings.Mode == modePoll {
			return s.poll(ctx)
		}
		if err := s.drainPending(ctx); err != nil {
			return err
		}
		return s.follow(ctx)
	})
	return group.Wait()
}

// use gives work the connection, for a bounded time.
func (s *session) use(ctx context.Context, work func(context.Context) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	return work(ctx)
}

func (s *session) enter(state string) {
	if s.status.enter(state, nil) {
		s.log.Info("relay is "+describeState(state), "table", s.table.name, "mode", s.settings.Mode, "to", s.settings.destination())
	}
}

func describeState(state string) string {
	if state == stateStandby {
		return "standing by while another process leads"
	}
	return state
}

func (s *session) identify(ctx context.Context) error {
	var databaseOID uint32
	err := s.conn.QueryRow(ctx, `SELECT quote_ident(current_user), quote_ident(datname), oid FROM pg_database WHERE datname = current_database()`).
		Scan(&s.role, &s.database, &databaseOID)
	if err != nil {
		return err
	}
	s.slot = slotName(s.settings.Name, databaseOID)
	return nil
}

func (s *session) checkSetUp(ctx context.Context) error {
	if err := s.inspect(ctx); err != nil {
		return err
	}
	if s.settings.Mode == modeWAL && !s.started {
		if err := s.checkReplication(ctx); err != nil {
			return err
		}
	}
	if err := s.checkSchema(ctx); err != nil {
		return err
	}
	_, err := s.readRecord(ctx)
	return err
}

// checkSchema installs the schema in a database that has none. An upgrade is left to the operator.
func (s *session) checkSchema(ctx context.Context) error {
	var absent, usable bool
	err := s.conn.QueryRow(ctx, `
		SELECT count(*) = 0, coalesce(bool_and(has_schema_privilege(oid, 'USAGE')), true)
		FROM pg_namespace WHERE nspname = 'pgherald'`).Scan(&absent, &usable)
	switch {
	case err != nil:
		return err
	case !usable:
		return refuse("a privilege is missing: run GRANT USAGE ON SCHEMA pgherald TO %s", s.role)
	case absent && s.established:
		return s.gap("the schema pgherald was dropped, and the checkpoint with it")
	case absent:
		if _, _, err := jobqueue.Migrate(ctx, s.conn); sqlState(err) == insufficientPrivilege {
			return refuse("%w: run `pgherald migrate` as the database's owner", err)
		} else if err != nil {
			return err
		}
		s.log.Info("installed the schema pgherald")
	}
	if err := jobqueue.CheckSchema(ctx, s.conn); errors.Is(err, jobqueue.ErrNoSchema) {
		return refusal{err}
	} else if err != nil {
		return err
	}
	if s.started {
		return nil
	}
	var refusals []error
	for _, table := range []string{"pgherald.relays", "pgherald._relay_pending", "pgherald.relay_set_aside"} {
		refusals = append(refusals, s.require(ctx, table, "SELECT", "INSERT", "UPDATE", "DELETE"))
	}
	if !s.settings.nats {
		refusals = append(refusals, s.requireFunction(ctx, "pgherald.enqueue_many"))
	}
	return errors.Join(refusals...)
}

func (s *session) requireFunction(ctx context.Context, name string) error {
	var allowed bool
	if err := s.conn.QueryRow(ctx, "SELECT has_function_privilege($1::text::regproc, 'EXECUTE')", name).Scan(&allowed); err != nil || allowed {
		return err
	}
	return refuse("a privilege is missing: run GRANT EXECUTE ON FUNCTION %s TO %s", name, s.role)
}

func (s *session) awaitLead(ctx context.Context) error {
	for tries := 0; ; tries++ {
		var leads bool
		err := s.use(ctx, func(ctx context.Context) (err error) {
			if leads, err = tryLead(ctx, s.conn, s.settings.Name); err != nil || leads || tries%4 != 0 {
				return err
			}
			if _, err := s.readRecord(ctx); err != nil {
				return err
			}
			return s.sample(ctx)
		})
		if err != nil || leads {
			return err
		}
		s.started = true
		s.enter(stateStandby)
		if err := sleep(ctx, s.pacing.standby); err != nil {
			return err
		}
	}
}

// beginLead has Postgres end the session, and so free the lock, if this process freezes.
func (s *session) beginLead(ctx context.Context) error {
	_, err := s.conn.Exec(ctx, `
		SELECT set_config(name, $1, false) FROM pg_settings WHERE name IN ('idle_session_timeout', 'idle_in_transaction_session_timeout')`,
		strconv.FormatInt(s.pacing.silence.Milliseconds(), 10))
	if err != nil {
		return err
	}
	return s.checkAndSample(ctx)
}

func (s *session) heartbeat(ctx context.Context) error {
	for {
		if err := sleep(ctx, s.pacing.heartbeat); err != nil {
			return err
		}
		if err := s.use(ctx, s.checkAndSample); err != nil {
			return err
		}
	}
}

func (s *session) checkAndSample(ctx context.Context) error {
	if err := s.verify(ctx); err != nil {
		return err
	}
	if err := s.sample(ctx); err != nil {
		return fmt.Errorf("read the relay's statistics: %w", err)
	}
	return nil
}
