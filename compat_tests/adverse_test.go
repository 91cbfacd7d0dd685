package compat_test

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

var adverseCases = flag.String("adverse-cases", "testdata/settings.cases,testdata/functions.cases,testdata/answers.cases",
	"the files of cases to play with an intruder and a saboteur")

// unaskedState lists what a client has that it has not asked for.
const unaskedState = `SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^(application_name|transaction_)'
	UNION ALL SELECT current_setting('app.tenant', true) WHERE current_setting('app.tenant', true) <> ''
	UNION ALL SELECT current_user WHERE current_user <> 'postgres' OR session_user <> 'postgres'
	UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
	UNION ALL SELECT 'lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
	UNION ALL SELECT name FROM pg_cursors`

// unaskedSequence raises a notice if lastval has a value.
const unaskedSequence = `DO $$BEGIN RAISE NOTICE '%', lastval(); EXCEPTION WHEN object_not_in_prerequisite_state THEN NULL; END$$`

// intruder returns a function that takes the backend that was last given back, looks for what another client has left
// on it, and keeps it until the next call. So each transaction of a conversation gets a backend that has changed hands.
func intruder(t *testing.T, addr, database string) func() error {
	var last rig.Client
	count := 0
	return func() error {
		// A new client with a name of its own has no backend that the pool would prefer for it.
		count++
		next := rig.Connect(t, addr, database, "application_name", fmt.Sprint("intruder ", count))
		seen := next.Query("BEGIN; " + unaskedState + "; " + unaskedSequence + "; COMMIT; BEGIN")
		if seen.Err() != nil || len(seen.Only("DAN")) > 0 {
			return fmt.Errorf("the intruder got %v", seen)
		}
		if last.Client != nil {
			last.Run("COMMIT")
			last.Close()
		}
		last = next
		return nil
	}
}

// Only the proxy writes these: the read-back, and the statements of a guard.
var (
	ownQuery = regexp.MustCompile(`^(SHOW "|SHOW statement_timeout;SHOW lock_timeout)`)
	ownParse = regexp.MustCompile(`^\x00(SET "\w+" TO E')`)
)

// saboteur fails the proxy's own statements at random, but so few in one step that it need not give up.
type saboteur struct {
	mu      sync.Mutex
	random  *rand.Rand
	allowed int
	// struck counts its strikes at read-backs, and at guards.
	struck *[2]atomic.Int32
}

func (s *saboteur) allow(count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.allowed = count
}

func (s *saboteur) filter(frame []byte) []byte {
	const failure = "DO $$BEGIN RAISE query_canceled; END$$"
	body := frame[wire.HeaderSize:]
	isQuery, isParse := frame[0] == 'Q' && ownQuery.Match(body), frame[0] == 'P' && ownParse.Match(body)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !isQuery && !isParse || s.allowed == 0 || s.random.IntN(5) > 0 {
		return frame
	}
	s.allowed--
	if isQuery {
		s.struck[0].Add(1)
		return wire.Append(nil, 'Q', failure, "\x00")
	}
	s.struck[1].Add(1)
	return wire.Append(nil, 'P', "\x00", failure, "\x00\x00\x00")
}

// adversity runs proxies with an intruder and a saboteur.
type adversity struct{ struck [2]atomic.Int32 }

// newAdversity fails the test unless the saboteur has recognised both kinds of statement.
func newAdversity(t *testing.T) *adversity {
	a := &adversity{}
	t.Cleanup(func() {
		if readBacks, guards := a.struck[0].Load(), a.struck[1].Load(); readBacks == 0 || guards == 0 {
			t.Errorf("the saboteur has struck at %d read-backs and %d guards", readBacks, guards)
		}
	})
	return a
}

func (a *adversity) start(t *testing.T, stage *conversation.Stage) string {
	settings, enemy := poolOfFour(), &saboteur{random: rand.New(rand.NewPCG(*firstSeed, 1)), struck: &a.struck}
	settings.Pool.Size += 2
	addr := rig.Start(t, dsn(link.Options{Requests: enemy.filter}.New(t, postgres(t)).Addr, "postgres"), settings).Addr
	intrude := intruder(t, addr, stage.Database)
	stage.BeforeStep = func() error {
		enemy.allow(0)
		defer enemy.allow(2)
		return intrude()
	}
	return addr
}

func TestCasesUnderAdversity(t *testing.T) {
	t.Parallel()
	playCases(t, newAdversity(t).start, strings.Split(*adverseCases, ",")...)
}

func TestRandomConversationsUnderAdversity(t *testing.T) {
	t.Parallel()
	stage := conversation.Stage{Postgres: postgres(t), Database: pgtest.Database(t, pgtest.Shared(t)), Patience: rig.Patience}
	pgtest.Exec(t, dsn(stage.Postgres, stage.Database), conversation.RandomSchema)
	addr := newAdversity(t).start(t, &stage)
	for seed := *firstSeed + *runs; seed < *firstSeed+*runs+*runs/4; seed++ {
		c := conversation.Random(seed, strings.Split(*topics, ","))
		if err := playBoth(stage, c, addr); err != nil {
			t.Fatalf("\n%s\n%v", c, err)
		}
	}
}

// Some of the proxy's own statements cannot be tried again. A client that loses a LISTEN by that is told.
func TestAListenIsNeverLostSilently(t *testing.T) {
	t.Parallel()
	for _, own := range []string{"pg_catalog.pg_listening_channels()", ";NOTIFY pgherald_", "UNLISTEN *"} {
		t.Run(own, func(t *testing.T) {
			var struck atomic.Bool
			s := newSceneVia(t, link.Options{Requests: func(frame []byte) []byte {
				if frame[0] == 'Q' && bytes.Contains(frame, []byte(own)) {
					struck.Store(true)
					return wire.Append(nil, 'Q', "SELECT 1/0\x00")
				}
				return frame
			}}.New(t, postgres(t)).Addr, poolOf(1))
			listener := s.connect()
			if reply := listener.Query("DO $$BEGIN LISTEN x; END$$"); reply.Err() == nil {
				s.Direct.Run("NOTIFY x, 'heard'")
				listener.Hears("heard")
			} else if reply.Only("E")[0].Severity == "FATAL" == (own == "UNLISTEN *") {
				t.Errorf("got %v", reply)
			}
			if seen := s.connect().Run("NOTIFY x").Only("A"); len(seen) > 0 {
				t.Errorf("another client got %v", seen)
			}
			if !struck.Load() {
				t.Error("the proxy has sent no such statement")
			}
		})
	}
}
