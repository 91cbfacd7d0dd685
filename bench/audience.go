package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/wire"
)

const (
	serialDigits = 10
	payloadSize  = 64
	// ahead is how many notifications a burst may publish beyond those delivered.
	ahead = 2000
)

// audience is a publisher and its listeners, each of which checks that it gets every notification once and in order.
type audience struct {
	publisher *client
	listeners []*client
	channels  int
	sent      int

	readers          sync.WaitGroup
	received, wanted atomic.Int64
	reached          chan struct{}
	failed           chan error
}

func gather(ctx context.Context, port, listeners, channels int) (a *audience, err error) {
	a = &audience{channels: channels, reached: make(chan struct{}, 1), failed: make(chan error, 1)}
	if a.publisher, err = dial(ctx, port); err != nil {
		return nil, err
	}
	for i := range listeners {
		c, err := dial(ctx, port)
		if err == nil {
			a.listeners = append(a.listeners, c)
			err = c.exec(fmt.Sprintf("LISTEN bench_%d", i%channels))
		}
		if err != nil {
			a.close()
			return nil, err
		}
		a.readers.Go(func() {
			select {
			case a.failed <- a.listen(c, i%channels):
			default:
			}
		})
	}
	return a, nil
}

func (a *audience) close() {
	for _, c := range append(a.listeners, a.publisher) {
		_ = c.Close()
	}
	a.readers.Wait()
}

func (a *audience) listen(c *client, serial int) error {
	for ; ; serial += a.channels {
		_, body, err := c.next()
		if err != nil {
			return err
		}
		if got, err := serialOf(body); err != nil || got != serial {
			return fmt.Errorf("a listener expected notification %d and got %q", serial, body)
		}
		if a.received.Add(1) == a.wanted.Load() {
			select {
			case a.reached <- struct{}{}:
			default:
			}
		}
	}
}

// serialOf returns the number with which a notification's payload begins.
func serialOf(body []byte) (int, error) {
	_, payload, _ := wire.CutString(body[4:])
	return strconv.Atoi(string(payload[:serialDigits]))
}

func (a *audience) publish(count int) error {
	var sql strings.Builder
	padding := strings.Repeat("x", payloadSize-serialDigits)
	for range count {
		fmt.Fprintf(&sql, "NOTIFY bench_%d,'%0*d%s';", a.sent%a.channels, serialDigits, a.sent, padding)
		a.sent++
	}
	return a.publisher.exec(sql.String())
}

// await returns once the first count notifications have reached all their listeners.
func (a *audience) await(count int) error {
	wanted := int64(count * len(a.listeners) / a.channels)
	for a.wanted.Store(wanted); a.received.Load() < wanted; {
		select {
		case <-a.reached:
		case err := <-a.failed:
			return err
		case <-time.After(patience):
			return errors.New("notifications were lost")
		}
	}
	return nil
}

// latency returns the medians, in ms, of NOTIFY's round trip and of the time until the last listener has it.
func (a *audience) latency(limit time.Duration) (roundTrip, lastDelivery float64, err error) {
	var samples [][2]time.Duration
	for began := time.Now(); len(samples) < 5 || len(samples) < 200 && time.Since(began) < limit; time.Sleep(time.Millisecond) {
		start := time.Now()
		if err := a.publish(1); err != nil {
			return 0, 0, err
		}
		answered := time.Since(start)
		if err := a.await(a.sent); err != nil {
			return 0, 0, err
		}
		samples = append(samples, [2]time.Duration{answered, time.Since(start)})
	}
	ms := func(i int) float64 {
		return median(samples, func(s [2]time.Duration) float64 { return s[i].Seconds() * 1000 })
	}
	return ms(0), ms(1), nil
}

// burst returns deliveries per second.
func (a *audience) burst(limit time.Duration, perTransaction int) (float64, error) {
	before, began := a.received.Load(), time.Now()
	for time.Since(began) < limit {
		if err := errors.Join(a.publish(perTransaction), a.await(a.sent-ahead)); err != nil {
			return 0, err
		}
	}
	err := a.await(a.sent)
	return float64(a.received.Load()-before) / time.Since(began).Seconds(), err
}
