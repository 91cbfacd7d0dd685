package auth

import (
	"context"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
)

const awayDelay = 200 * time.Millisecond

// outlast repeats ask while Postgres is away, if the login is to wait. It gives
// up just before the login's deadline, so that the client is told the cause.
func outlast[T any](ctx context.Context, l *login, ask func() (T, error)) (T, error) {
	for {
		answer, err := ask()
		deadline, bounded := ctx.Deadline()
		if !l.waits || !upstream.IsAway(err) || bounded && time.Until(deadline) < 2*awayDelay {
			return answer, err
		}
		select {
		case <-time.After(awayDelay):
		case <-ctx.Done():
			return answer, err
		}
	}
}
