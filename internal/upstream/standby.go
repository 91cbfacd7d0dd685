package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/wire"
)

const (
	// heartbeat is the longest pause between two questions to a standby, and shortestPause the one while it is about to catch up.
	heartbeat, shortestPause = 250 * time.Millisecond, 100 * time.Microsecond
	// A standby that has owed an answer for silence is passed over. After hangTimeout its backends are cut.
	silence, hangTimeout = 250 * time.Millisecond, 10 * time.Second
)

// replayedSQL has the timeline from the control file where the service role may not see the receiver. That is right only from the next restartpoint.
const replayedSQL = `SELECT pg_catalog.pg_is_in_recovery(), pg_catalog.pg_last_wal_replay_lsn(),
	coalesce((pg_catalog.pg_stat_get_wal_receiver()).received_tli,
		greatest((pg_catalog.pg_control_recovery()).min_recovery_end_timeline, (pg_catalog.pg_control_checkpoint()).timeline_id))`

var errNoStandby = errors.New("it is not in recovery")

// ErrHung is why a connection to a standby was cut.
var ErrHung = wire.Errorf("08006", "terminating connection because the standby has not answered for %v", hangTimeout)

// Standby is a server in recovery, for as long as one connection to it lasts. After a restart it may have replayed less than before.
type Standby struct {
	all      *Standbys
	address  string
	identity identity
	links    links // of its backends
	behind   chan struct{}
	doubted  chan struct{}
	gone     chan struct{}

	// The rest is guarded by all.mu.
	replayed uint64
	timeline uint32
	current  time.Time // it has every commit from before then
	overdue  uint64    // a position for which readers have waited in vain
	owing    time.Time // when the question under way was asked, or zero
	answered time.Time // when the last that it has answered was
	news     chan struct{}
}

// IsGone reports whether it must get no more readers.
func (sb *Standby) IsGone() bool {
	select {
	case <-sb.gone:
		return true
	default:
		return false
	}
}

func (sb *Standby) errGone() error {
	return wire.Errorf("08006", "the standby at %s is gone", sb.address)
}

func (sb *Standby) isSilent(now time.Time) bool {
	return !sb.owing.IsZero() && now.Sub(sb.owing) > silence
}

// follows reports whether its positions are those of the primary.
func (sb *Standby) follows() bool {
	return sb.identity.system == sb.all.primary.system && sb.timeline == sb.all.history.timeline
}

// passedOver says why no reader should wait for it, if so.
func (sb *Standby) passedOver(now time.Time) string {
	switch {
	case sb.isSilent(now):
		return "it does not answer"
	case sb.all.primary.system == "":
		return "the primary's position is unknown"
	case sb.identity.system != sb.all.primary.system:
		return "it belongs to another cluster"
	case !sb.follows():
		return "it is on another timeline"
	case sb.replayed < sb.overdue:
		return report.LagFault
	}
	return ""
}

// Confirm takes what a new backend has answered to StartedSQL, and returns once it is sure that both are on the same server.
func (sb *Standby) Confirm(ctx context.Context, started string) error {
	if started != sb.identity.started {
		return fmt.Errorf("%s leads to more than one server", sb.address)
	}
	for called := time.Now(); ; {
		sb.all.mu.Lock()
		if sb.news == nil {
			sb.news = make(chan struct{})
		}
		answered, news := sb.answered, sb.news
		sb.all.mu.Unlock()
		if answered.After(called) {
			return nil
		}
		signal(sb.doubted)
		select {
		case <-news:
		case <-sb.gone:
			return sb.errGone()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t *target) hostAt(address string) *host {
	if i := slices.IndexFunc(t.hosts, func(h *host) bool { return h.address == address }); i >= 0 {
		return t.hosts[i]
	}
	return nil
}

// followHost follows a host whenever it is a standby.
func (ss *Standbys) followHost(ctx context.Context, address string) {
	for ctx.Err() == nil {
		t := ss.server.target.Load()
		h := t.hostAt(address)
		if h == nil || h == t.primary.Load() && ss.server.Health().Err == nil {
			pause(ctx, retryInterval)
			continue
		}
		err := ss.followStandby(ctx, t, h)
		ss.update(func() { ss.faults[address] = h.explain(err) })
		pause(ctx, watchInterval)
	}
}

func (ss *Standbys) followStandby(ctx context.Context, t *target, h *host) error {
	config := &t.configFor(h.routes...).Config
	config.ValidateConnect, config.ConnectTimeout = nil, min(config.ConnectTimeout, hangTimeout)
	conn, err := t.connectAsService(ctx, config)
	if err != nil {
		return err
	}
	standby, err := newAsker(ctx, conn, replayedSQL, hangTimeout)
	if err != nil {
		return err
	}
	defer standby.closeWith(ctx)()
	sb := &Standby{
		all: ss, address: h.address, identity: standby.identity, links: links{all: map[*link]struct{}{}},
		behind: make(chan struct{}, 1), doubted: make(chan struct{}, 1), gone: make(chan struct{}),
	}
	for err == nil {
		if err = sb.poll(standby); err == nil {
			err = sb.rest(ctx)
		}
	}
	close(sb.gone)
	ss.update(func() { ss.live = slices.DeleteFunc(ss.live, func(other *Standby) bool { return other == sb }) })
	if pgconn.Timeout(err) {
		sb.links.cutIf(func(*link) bool { return true })
	}
	return err
}

func (sb *Standby) poll(standby *asker) error {
	ss, asked := sb.all, time.Now()
	ss.mu.Lock()
	sb.owing = asked
	ss.mu.Unlock()
	row, err := standby.ask()
	if err != nil {
		return err
	}
	if string(row[0]) != "t" {
		return errNoStandby
	}
	replayed, err := parsePosition(row[1])
	if err != nil {
		return err
	}
	timeline, _ := strconv.ParseUint(string(row[2]), 10, 32)
	ss.update(func() {
		if sb.answered.IsZero() {
			ss.live = append(ss.live, sb)
		}
		sb.replayed, sb.timeline = replayed, max(sb.timeline, uint32(timeline))
		sb.owing, sb.answered = time.Time{}, asked
		if sb.news != nil {
			close(sb.news)
			sb.news = nil
		}
	})
	return nil
}

// rest waits until there is a reason to ask again. The further behind a standby is, the less often it is asked.
func (sb *Standby) rest(ctx context.Context) error {
	length, behind := heartbeat, sb.behind
	sb.all.mu.Lock()
	select {
	case <-behind: // the history has all that this could tell
	default:
	}
	if next, lags := sb.all.history.beyond(sb.replayed); !sb.follows() {
		behind = nil
	} else if lags {
		length, behind = min(max(time.Since(next.asked)/8, shortestPause), heartbeat), nil
	}
	sb.all.mu.Unlock()
	select {
	case <-time.After(length):
	case <-behind:
	case <-sb.doubted:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// Hosts describes the DSN's hosts. Without Follow, only the primary is known.
func (s *Server) Hosts() (list []report.Host) {
	t, ss, now := s.target.Load(), s.standbys, time.Now()
	ss.mu.Lock()
	defer ss.mu.Unlock()
	for _, h := range t.hosts {
		row := report.Host{Address: h.address, Role: report.UnknownRole}
		switch i := slices.IndexFunc(ss.live, func(sb *Standby) bool { return sb.address == h.address }); {
		case i >= 0:
			sb := ss.live[i]
			row.Role, row.Fault = report.StandbyRole, sb.passedOver(now)
			if row.LagKnown = sb.follows() && s.Health().Err == nil; row.LagKnown {
				row.Lag = ss.history.lag(sb.replayed, now)
			}
		case h == t.primary.Load() && s.Health().Err == nil:
			row.Role, row.LagKnown = report.PrimaryRole, true
		case h == t.primary.Load():
			row.Fault = s.Health().Err.Error()
		case ss.faults[h.address] != nil:
			row.Fault = ss.faults[h.address].Error()
		}
		list = append(list, row)
	}
	return list
}
