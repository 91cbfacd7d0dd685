package outbox

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
)

// session is a relay's life on one connection: it checks the set-up, waits for
// the lead, and relays until something fails. The advisory lock goes with it.
type session struct {
	*link
	lead    *lead
	source  source
	sender  *sender
	sampler *sampler
}

// source is how a mode learns of inserts.
type source interface {
	// check refuses a server or a role that cannot serve the mode.
	check(ctx context.Context) error
	// establish makes what the mode needs in Postgres or, for a relay that has started before, brings it up to date.
	establish(ctx context.Context, found record) error
	// verify checks that the session still leads and that no row can have passed unseen.
	verify(ctx context.Context) error
	// run hands rows to the sender until something fails.
	run(ctx context.Context, to *sender) error
}

func newSession(l *link) *session {
	held := &lead{link: l}
	s := &session{link: l, lead: held, source: &walSource{held}, sender: &sender{lead: held}, sampler: &sampler{link: l}}
	if l.settings.Mode == modePoll {
		s.source = &pollSource{held}
	}
	return s
}

func (r *Relay) runSession(ctx context.Context) error {
	l, err := r.openLink(ctx)
	if err != nil {
		return err
	}
	defer l.close()
	s := newSession(l)
	// A relay that is stuck is the one whose slot grows. The failure to report is the session's own.
	defer func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second) // the connection may be dead
		defer cancel()
		if !r.started || s.use(ctx, s.sampler.sample) != nil {
			_ = s.use(ctx, s.sampler.sampleSlot)
		}
	}(ctx)
	if err := s.use(ctx, s.checkSetUp); err != nil {
		return err
	}
	if r.settings.nats {
		s.sender.broker = &broker{settings: r.settings}
		defer s.sender.broker.close()
		// A broker that is merely down must not keep the relay from beginning to collect rows.
		if !r.started {
			if err := s.sender.broker.open(ctx); isRefusal(err) {
				return err
			} else if err != nil {
				r.log.Warn("the broker cannot be reached yet", "error", err)
			}
		}
	}
	if err := s.awaitLead(ctx); err != nil {
		return err
	}
	if err := s.lead.takeOver(ctx, s.source); err != nil {
		return err
	}
	if err := s.use(ctx, s.beginLead); err != nil {
		return err
	}
	r.started = true

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.heartbeat(ctx) })
	group.Go(func() error { return s.source.run(ctx, s.sender) })
	return group.Wait()
}

func (s *session) checkSetUp(ctx context.Context) error {
	if err := s.inspect(ctx); err != nil {
		return err
	}
	if !s.started {
		if err := s.source.check(ctx); err != nil {
			return err
		}
	}
	if err := s.checkSchema(ctx); err != nil {
		return err
	}
	_, err := s.lead.readRecord(ctx)
	return err
}

func (s *session) awaitLead(ctx context.Context) error {
	for tries := 0; ; tries++ {
		var leads bool
		err := s.use(ctx, func(ctx context.Context) (err error) {
			if leads, err = tryLead(ctx, s.conn, s.settings.Name); err != nil || leads || tries%4 != 0 {
				return err
			}
			if _, err := s.lead.readRecord(ctx); err != nil {
				return err
			}
			return s.sampler.sample(ctx)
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
	if err := s.source.verify(ctx); err != nil {
		return err
	}
	if err := s.sampler.sample(ctx); err != nil {
		return fmt.Errorf("read the relay's statistics: %w", err)
	}
	return nil
}
