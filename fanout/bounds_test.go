package fanout

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pgherald/pgherald/listener"
)

// These tests run on simulated time, so their rates and delays are exact on any machine.

const kB = 1000

// reader stands for a client whose socket is always full, and takes a chunk at each interval.
type reader struct {
	*client
	bytes  atomic.Int64
	losses atomic.Int64
}

type simulation struct {
	*Router
	t       *testing.T
	source  feed
	over    chan struct{}
	readers sync.WaitGroup
	peak    int64 // of the queued bytes
}

func simulate(t *testing.T, options Options, play func(*simulation)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := &simulation{t: t, source: make(feed), over: make(chan struct{})}
		s.Router = startRouter(t, s.source.source, options)
		defer s.readers.Wait()
		defer close(s.over)
		play(s)
	})
}

// reader takes rate bytes a second, in chunks of 70 kB, but nothing while stopped says so.
func (s *simulation) reader(channel string, rate int, stopped func(*reader) bool) *reader {
	r := &reader{client: subscribe(s.t, s.Router, "db", channel)}
	r.SetStalled(SocketFull)
	s.readers.Go(func() {
		tick := time.NewTicker(70 * kB * time.Second / time.Duration(rate))
		defer tick.Stop()
		var buffer []byte
		for {
			select {
			case <-tick.C:
			case <-s.over:
				return
			}
			if stopped != nil && stopped(r) {
				continue
			}
			var loss *Loss
			buffer, loss = r.Read(buffer[:0], 70*kB)
			r.bytes.Add(int64(len(buffer)))
			if loss != nil {
				r.losses.Add(1)
			}
		}
	})
	return r
}

// burst offers size bytes to each channel in turn, as fast as the Router takes them.
func (s *simulation) burst(size int, channels ...string) time.Duration {
	began, taken := time.Now(), make(chan struct{})
	var frames [][]byte
	for _, name := range channels {
		frames = append(frames, frameOf(1, name, strings.Repeat("x", 7*kB-len(frameOf(1, name, "")))))
	}
	s.source <- func(sink listener.Sink) error {
		defer close(taken)
		for range size / (7 * kB) {
			for _, frame := range frames {
				sink.Notification(frame)
				s.peak = max(s.peak, s.totalBytes.Load())
			}
		}
		return nil
	}
	<-taken
	return time.Since(began)
}

func (s *simulation) wantWhole(size int, readers ...*reader) {
	s.t.Helper()
	for _, r := range readers {
		for r.Lag() > 0 {
			time.Sleep(time.Second)
		}
		synctest.Wait()
		if r.losses.Load() > 0 || r.Loss() != nil || r.bytes.Load() != int64(size) {
			s.t.Fatalf("a reader got %d of %d bytes, and %d losses", r.bytes.Load(), size, r.losses.Load())
		}
	}
}

func TestABacklogBelowTheTotalBoundDropsNoReaderAndDelaysNobody(t *testing.T) {
	simulate(t, Options{MaxSubscriberBytes: 1 << 20}, func(s *simulation) {
		var crowd []*reader
		for i := range 200 {
			crowd = append(crowd, s.reader("a", 100*kB+i*kB, nil))
		}
		if took := s.burst(4200*kB, "a"); took > 0 || s.peak > 5000*kB {
			s.t.Errorf("the burst took %v and %d bytes", took, s.peak)
		}
		if stats := s.Channels()[0]; stats.QueuedBytes != 4200*kB || s.Rate("db", "a") != 600/rateMemory.Seconds() {
			s.t.Errorf("the channel shows %+v", stats)
		}
		s.wantWhole(4200*kB, crowd...)
	})
}

func TestOnlyASubscriberThatIsStalledForASecondMeetsItsOwnBound(t *testing.T) {
	simulate(t, Options{}, func(s *simulation) {
		began := time.Now()
		hiccup := s.reader("a", 50000*kB, func(*reader) bool { return time.Since(began) < 900*time.Millisecond })
		stalled := map[Stall]*client{}
		for _, stall := range []Stall{Flowing, SocketFull, InTransaction} {
			stalled[stall] = subscribe(s.t, s.Router, "db", "a")
			stalled[stall].SetStalled(stall)
		}
		s.burst(35000*kB, "a")
		time.Sleep(time.Minute)
		s.wantWhole(35000*kB, hiccup)
		for stall, c := range stalled {
			if (c.Loss() == nil) != (stall == Flowing) {
				s.t.Errorf("with stall %d the loss is %v", stall, c.Loss())
			}
		}
	})
}

func TestAnEndlessFloodDropsThoseFurthestBehindAndNoOther(t *testing.T) {
	simulate(t, Options{MaxTotalBytes: 10000 * kB}, func(s *simulation) {
		fast, slow := s.reader("a", 20000*kB, nil), s.reader("a", 1000*kB, nil)
		for range 50 {
			s.burst(1400*kB, "a")
			time.Sleep(100 * time.Millisecond)
		}
		if s.wantWhole(50*1400*kB, fast); slow.losses.Load() == 0 || s.peak > 10000*kB {
			s.t.Errorf("the peak was %d bytes, and the slow reader had %d losses", s.peak, slow.losses.Load())
		}
	})
}

func TestAnOverflowSaysHowMuchWasLost(t *testing.T) {
	simulate(t, Options{MaxSubscriberBytes: 70 * kB}, func(s *simulation) {
		c := subscribe(s.t, s.Router, "db", "a", "b")
		c.SetStalled(InTransaction)
		s.burst(77*kB, "a", "b")
		time.Sleep(2 * stallPatience)
		s.burst(7*kB, "a", "b")
		if err := c.Loss().Err(); err.Code != "54000" || !strings.HasPrefix(err.Message, "22 notifications were lost") {
			s.t.Errorf("told %v", err)
		}
		if events := c.drain(); len(events) != 3 || events[0] != reasonOverflow {
			s.t.Errorf("read %d events", len(events))
		}
	})
}

func TestTheTotalBoundCountsSharedBytesOnceAndDropsTheLongestQueues(t *testing.T) {
	simulate(t, Options{MaxTotalBytes: 1000 * kB}, func(s *simulation) {
		stalled := func(channel string) *client {
			c := subscribe(s.t, s.Router, "db", channel)
			c.SetStalled(InTransaction)
			return c
		}
		var sharers []*client
		for range 100 {
			sharers = append(sharers, stalled("shared"))
		}
		s.burst(70*kB, "shared")
		var hogs []string
		for i := range 4 {
			hogs = append(hogs, fmt.Sprint("hog", i))
			stalled(hogs[i])
		}
		s.burst(700*kB, hogs...)
		harmed := slices.ContainsFunc(sharers, func(c *client) bool { return c.Loss() != nil || c.Lag() != 70*kB })
		if losses := s.Stats().Losses; harmed || losses[reasonTotalOverflow] == 0 || s.peak > 1000*kB {
			s.t.Errorf("the peak was %d bytes; losses are %v; harm to those with short queues: %v", s.peak, losses, harmed)
		}
	})
}

func BenchmarkDelivery(b *testing.B) {
	for _, batch := range []int{1, 100} {
		b.Run(fmt.Sprint("1000 subscribers, batch of ", batch), func(b *testing.B) {
			source := make(feed)
			r := startRouter(b, source.source, Options{})
			var swept sync.WaitGroup
			for range 1000 {
				var s *Subscriber
				var buffer []byte
				s = r.Subscribe("db", func() {
					buffer, _ = s.Read(buffer[:0], batchSize)
					swept.Done()
				})
				s.Listen([]string{"a"}, func(error) {})
			}
			subscribe(b, r, "db", "behind the others")
			frame := frameOf(1, "a", strings.Repeat("x", 64))
			for b.Loop() {
				swept.Add(1000)
				source.publish(frame, batch)
				swept.Wait()
			}
			b.ReportMetric(float64(b.N*batch*1000)/b.Elapsed().Seconds(), "deliveries/s")
		})
	}
}
