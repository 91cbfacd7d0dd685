package upstream

import "time"

// StartedSQL is an expression that tells one server from another behind the same address. No setting changes its text.
const StartedSQL = `pg_catalog.to_char(pg_catalog.pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')`

// arrival is the primary that a connection has reached.
type arrival struct {
	started string
	dialled time.Time
}

// Identify takes what a new backend has answered to StartedSQL, before anyone uses it. If that is another
// primary than the last, the backends of the last are cut at once, and Watch looks for the rest.
// It returns ErrMoved if the backend itself is on a server that has been left.
func (s *Server) Identify(conn *Conn, started string) error {
	own := conn.link
	var moved, outrun bool
	own.change(func() {
		own.started = started
		last := s.links.latest
		switch {
		case own.standby || last.started == started:
		case own.dialled.Before(last.dialled):
			outrun = true
		default:
			moved = last.started != ""
			s.links.latest = arrival{started, own.dialled}
		}
	})
	if outrun {
		return ErrMoved
	}
	// Each backend cuts, so that none is used while the first to notice is still on its way here.
	s.links.cutIf(func(l *link) bool { return l.started != "" && !l.standby && l.started != s.links.latest.started })
	if moved {
		s.nudge()
	}
	return nil
}

// noteArrival records the primary that Watch has reached, unless a backend knows better.
func (ls *links) noteArrival(reached arrival) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if reached.dialled.After(ls.latest.dialled) {
		ls.latest = reached
	}
}

// isLatest reports whether no connection has reached a later primary than this one.
func (ls *links) isLatest(started string) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.latest.started == "" || ls.latest.started == started
}
