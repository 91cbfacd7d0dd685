package fanout

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/pgherald/pgherald/listener"
)

// wakeLog is the order in which subscribers were woken, each of which reads all that it has.
type wakeLog struct {
	open     chan struct{} // wakes wait until it is closed
	pending  sync.WaitGroup
	mu       sync.Mutex
	channels []string
}

func (l *wakeLog) subscribe(t *testing.T, r *Router, channel string, count int) {
	l.pending.Add(count)
	for range count {
		var s *Subscriber
		s = r.Subscribe("db", func() {
			defer l.pending.Done()
			<-l.open
			l.mu.Lock()
			defer l.mu.Unlock()
			l.channels = append(l.channels, channel)
			s.Read(nil, turnWork)
		})
		t.Cleanup(s.Close)
		s.Listen([]string{channel}, func(error) {})
	}
	subscribe(t, r, "db").mustListen()
}

// othersBefore counts the wakes of other channels before the last of this one.
func (l *wakeLog) othersBefore(channel string) (count int) {
	others := 0
	for _, woken := range l.channels {
		if woken == channel {
			count = others
		} else {
			others++
		}
	}
	return count
}

func TestAQuietChannelWaitsForOneTurnOfEachFloodedOne(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ floods, payloads, quietListeners, turns int }{
		{floods: 1, payloads: 1, quietListeners: 100, turns: 1},
		{floods: 1, payloads: 20, quietListeners: 100, turns: 1},
		{floods: 3, payloads: 20, quietListeners: inlineWakes + 1, turns: 1},
		{floods: 1, payloads: 20, quietListeners: 1000, turns: 8},
	} {
		t.Run(fmt.Sprintf("%+v", test), func(t *testing.T) {
			const floodListeners, payloadSize = 1000, 7000
			source := make(feed)
			r := New(source.source, Options{})
			log := &wakeLog{open: make(chan struct{})}
			r.running.Go(r.sweepers.sweep) // With one sweeper the order is exact.
			t.Cleanup(func() { r.sweepers.stop(); r.stop(); r.history.Close(); r.running.Wait() })
			log.subscribe(t, r, "quiet", test.quietListeners)
			for i := range test.floods {
				log.subscribe(t, r, fmt.Sprint("busy", i), floodListeners)
			}
			source <- func(sink listener.Sink) error {
				defer close(log.open)
				for i := range test.floods {
					for range test.payloads {
						sink.Notification(frameOf(1, fmt.Sprint("busy", i), strings.Repeat("x", payloadSize)))
					}
				}
				sink.Notification(frameOf(1, "quiet", ""))
				return nil
			}
			swept := make(chan struct{})
			go func() { log.pending.Wait(); close(swept) }()
			receive(t, swept)

			wakesInATurn := turnWork/(wakeWork+test.payloads*payloadSize) + 1
			if got, most := log.othersBefore("quiet"), test.turns*test.floods*wakesInATurn; got > most {
				t.Errorf("the quiet channel waited for %d wakes of the flood, want at most %d", got, most)
			}
			if got, least := log.othersBefore("quiet"), test.turns*test.floods; got < least {
				t.Errorf("the flood had %d wakes meanwhile, want at least one in each of its %d turns", got, least)
			}
		})
	}
}
