package upstream

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/wire"
)

// watchInterval is the pause between two of Watch's checks.
const watchInterval = time.Second

// search is the outcome of one look for the primary.
type search struct {
	err   error
	began time.Time
}

// requirePrimary adds to the DSN's target_session_attrs, since LISTEN and NOTIFY need the primary.
func requirePrimary(also pgconn.ValidateConnectFunc) pgconn.ValidateConnectFunc {
	return func(ctx context.Context, conn *pgconn.PgConn) error {
		if err := pgconn.ValidateConnectTargetSessionAttrsPrimary(ctx, conn); err != nil || also == nil {
			return err
		}
		return also(ctx, conn)
	}
}

func (s *Server) primaryFirst() []*host {
	primary := s.primary.Load()
	others := slices.DeleteFunc(slices.Clone(s.hosts), func(h *host) bool { return h == primary })
	return append([]*host{primary}, others...)
}

// onPrimary calls connect for the primary, and once more if that has to be looked for.
func (s *Server) onPrimary(ctx context.Context, connect func(*host) error) error {
	if len(s.hosts) == 1 {
		return connect(s.hosts[0])
	}
	last := s.searched.Load()
	if last != nil && last.err == nil {
		if err := connect(s.primary.Load()); !hostFailed(err) || ctx.Err() != nil {
			return err
		}
	}
	if err := s.findPrimary(ctx, last); err != nil {
		return err
	}
	return connect(s.primary.Load())
}

// hostFailed tells a host that is down, stopping or a standby from one that refuses this login.
func hostFailed(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && (refusal.Code == "08006" || strings.HasPrefix(refusal.Code, "57P"))
}

// findPrimary searches, unless a search has ended since the caller saw stale:
// a crowd that meets the same failure shares one search. One that failed counts
// only if it began after the call, or it may have missed a promotion.
func (s *Server) findPrimary(ctx context.Context, stale *search) error {
	called := time.Now()
	select {
	case s.searching <- struct{}{}:
		defer func() { <-s.searching }()
	case <-ctx.Done():
		return s.primary.Load().explain(ctx.Err())
	}
	if last := s.searched.Load(); last != stale && (last.err == nil || last.began.After(called)) {
		return last.err
	}
	began := time.Now()
	err := s.search(ctx)
	if err == nil || ctx.Err() == nil {
		s.searched.Store(&search{err, began})
	}
	return err
}

// search asks all hosts at once, so that dead ones cost one timeout in all. If
// two claim to be the primary, the one in use wins, then the first in the DSN.
func (s *Server) search(ctx context.Context) error {
	var probes sync.WaitGroup
	defer probes.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	hosts := s.primaryFirst()
	answers := make([]chan error, len(hosts))
	for i, h := range hosts {
		answers[i] = make(chan error, 1)
		probes.Go(func() {
			conn, err := s.connectService(ctx, h, "")
			if err == nil {
				closeService(conn)
			}
			answers[i] <- err
		})
	}
	var reasons []string
	for i, h := range hosts {
		err := <-answers[i]
		if err == nil {
			s.primary.Store(h)
			s.found.Store(true)
			return nil
		}
		reason := err.Error()
		if failure, ours := errors.AsType[*unavailable](err); ours {
			reason = lastCause(failure.cause)
		}
		reasons = append(reasons, h.address+": "+strings.TrimPrefix(reason, "ValidateConnect failed: "))
	}
	return wire.Errorf("08006", "could not find the Postgres primary: %s", strings.Join(reasons, "; "))
}

// Watch calls changed each time the primary has moved to another host, until
// ctx ends; it then returns nil. With several hosts it keeps one service connection.
func (s *Server) Watch(ctx context.Context, changed func()) error {
	if len(s.hosts) == 1 {
		<-ctx.Done()
		return nil
	}
	var known *host
	if s.found.Load() {
		known = s.primary.Load()
	}
	for ctx.Err() == nil {
		var conn *pgconn.PgConn
		var found *host
		err := s.onPrimary(ctx, func(h *host) (err error) {
			found = h
			conn, err = s.connectService(ctx, h, "")
			return err
		})
		if err != nil {
			pause(ctx) // whoever needs a connection meanwhile is told why there is none
			continue
		}
		if known != nil && known != found {
			changed()
		}
		known = found
		for stays := true; stays; {
			stays = pause(ctx) && s.primary.Load() == found && s.stillPrimary(ctx, conn)
		}
		closeService(conn)
	}
	return nil
}

func (s *Server) stillPrimary(ctx context.Context, conn *pgconn.PgConn) bool {
	ctx, cancel := context.WithTimeout(ctx, s.config.ConnectTimeout)
	defer cancel()
	return s.config.ValidateConnect(ctx, conn) == nil
}

func pause(ctx context.Context) (elapsed bool) {
	select {
	case <-time.After(watchInterval):
		return true
	case <-ctx.Done():
		return false
	}
}

func closeService(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed whatever happens
}
