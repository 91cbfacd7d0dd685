package compat_test

import (
	"errors"
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the random conversations")
	runs      = flag.Uint64("runs", 150, "how many random conversations to play")
	topics    = flag.String("topics", strings.Join(conversation.Topics, ","), "what random conversations may be about")
	failures  = flag.Int("failures", 1, "how many failing random conversations to shrink before giving up")
)

// All conversations pass through one proxy, so what one leaves behind meets the next.
func TestRandomConversations(t *testing.T) {
	t.Parallel()
	stage := conversation.Stage{Postgres: postgres(t), Database: pgtest.Database(t, pgtest.Shared(t)), Patience: rig.Patience}
	pgtest.Exec(t, dsn(stage.Postgres, stage.Database), conversation.RandomSchema)
	server := rig.Start(t, dsn(stage.Postgres, "postgres"), withEveryShortcut())
	failed := 0
	for seed := *firstSeed; seed < *firstSeed+*runs && failed < *failures; seed++ {
		c := conversation.Random(seed, strings.Split(*topics, ","))
		if err := playBoth(stage, c, server.Addr); err != nil {
			failed++
			c, err = shrink(t, stage, c, err)
			t.Errorf("\n%s\n%v", c, err)
		}
	}
}

func withEveryShortcut() proxy.Settings {
	settings := poolOfFour()
	settings.CacheUnnamedStatements = true
	return settings
}

func playBoth(stage conversation.Stage, c conversation.Case, addr string) error {
	want, err := stage.Record(c)
	if err != nil {
		return err
	}
	return stage.Compare(c, addr, want)
}

// shrink uses a new proxy for each attempt, so that its result fails as a case of its own.
func shrink(t *testing.T, stage conversation.Stage, c conversation.Case, cause error) (conversation.Case, error) {
	stage.Patience = time.Second
	deadline := time.Now().Add(time.Minute)
	c = conversation.Shrink(c, func(smaller conversation.Case) bool {
		if time.Now().After(deadline) {
			return false
		}
		server := rig.Start(t, dsn(stage.Postgres, "postgres"), withEveryShortcut())
		defer server.Stop()
		err := playBoth(stage, smaller, server.Addr)
		if _, differs := errors.AsType[*conversation.Difference](err); !differs {
			return false
		}
		cause = err
		return true
	})
	return c, cause
}
