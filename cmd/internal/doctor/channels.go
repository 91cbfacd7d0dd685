package doctor

import (
	"context"
	"time"

	"github.com/pgherald/pgherald/internal/scheduler"
)

// stagedTooLong is far beyond what a running scheduler needs.
const stagedTooLong = 5 * time.Second

func (e *examination) checkChannels(ctx context.Context) finding {
	stats, err := scheduler.ReadChannelStats(ctx, e.conn)
	switch {
	case err != nil:
		return failWith(err)
	case stats == nil:
		return ok("not installed, or not granted to the service role")
	case stats.OldestStaged > stagedTooLong:
		return warn("%d messages wait for a scheduler, the oldest for %v", stats.Staged, stats.OldestStaged.Round(time.Second)).
			fixBy("Run pgherald serve or a Go worker for this database. If one runs, its log says what stops its scheduler.")
	}
	return ok("%d messages are staged", stats.Staged)
}
