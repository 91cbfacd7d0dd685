package upstream

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/pgherald/pgherald/internal/report"
)

// Survey follows the hosts until each has answered or ctx ends, and describes all but the primary.
// It is for a Server whose standbys are not followed otherwise. The error says why the primary's position cannot be had.
func (s *Server) Survey(ctx context.Context) ([]report.Host, error) {
	if len(s.target.Load().hosts) == 1 {
		return nil, nil
	}
	following, stop := context.WithCancel(context.WithoutCancel(ctx)) // its end forgets what was heard
	var follower sync.WaitGroup
	follower.Go(func() { s.standbys.Follow(following) })
	defer follower.Wait()
	defer stop()
	for {
		failure := s.standbys.Failure()
		others := slices.DeleteFunc(s.Hosts(), func(h report.Host) bool { return h.Address == s.Primary() })
		if ctx.Err() != nil || !errors.Is(failure, errNotAsked) && !slices.ContainsFunc(others, isUnheard) {
			return others, failure
		}
		pause(ctx, retryInterval)
	}
}

func isUnheard(h report.Host) bool { return h.Role == report.UnknownRole && h.Fault == "" }
