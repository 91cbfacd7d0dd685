package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
)

const (
	// calmly is how many streams connect at a time, where that is not what is measured.
	calmly          = 100
	messagesInATurn = 9
	missedMessages  = 10
)

func layouts() []int { return []int{1, *streams} }

func (l *lab) delivery(ctx context.Context) error {
	fmt.Printf("| Channels | Server | KiB for an idle stream | Last delivery |\n|--:|---|--:|--:|\n")
	for _, channels := range layouts() {
		var samples [2][2][]float64
		for round := range *rounds {
			for _, side := range []int{round % 2, 1 - round%2} {
				figures, err := l.deliveryTurn(ctx, l.newChannels(channels), side == 1)
				if err != nil {
					return err
				}
				for i, figure := range figures {
					samples[side][i] = append(samples[side][i], figure)
				}
			}
		}
		for side, name := range []string{"pgherald", "centrifuge"} {
			s := samples[side]
			fmt.Printf("| %d | %s | %.1f | %.0f ms |\n", channels, name, throwaway.Median(s[0]), throwaway.Median(s[1]))
		}
	}
	fmt.Println()
	return nil
}

// deliveryTurn returns the figures of a row. The memory is taken after the messages.
func (l *lab) deliveryTurn(ctx context.Context, channels []string, onPeer bool) ([]float64, error) {
	s, err := l.startPgherald(ctx) // which is the peer's scheduler too
	if err != nil {
		return nil, err
	}
	defer s.stop()
	if onPeer {
		if s, err = l.startPeer(ctx, channels); err != nil {
			return nil, err
		}
		defer s.stop()
	}
	time.Sleep(time.Second) // for the scheduler to start
	before, err := s.residentKiB()
	if err != nil {
		return nil, err
	}
	c := newCrowd(*streams, channels, 1)
	defer c.disconnect()
	if _, err := c.connect(ctx, s, calmly, 0); err != nil {
		return nil, err
	}
	var delays []float64
	for position := 1; position <= messagesInATurn; position++ {
		time.Sleep(100 * time.Millisecond)
		delay, err := c.await(1, func() error { return l.publish(ctx, channels, position, position) })
		if err != nil {
			return nil, err
		}
		delays = append(delays, delay.Seconds()*1000)
	}
	after, err := s.residentKiB()
	return []float64{(after - before) / float64(*streams), throwaway.Median(delays)}, err
}

func (l *lab) reconnect(ctx context.Context) error {
	fmt.Printf("| Channels | All current after | Most connections to Postgres for streams | Of the whole process |\n|--:|--:|--:|--:|\n")
	for _, channels := range layouts() {
		var seconds []float64
		var most connections
		for range *rounds {
			took, err := l.reconnectTurn(ctx, l.newChannels(channels), &most)
			if err != nil {
				return err
			}
			seconds = append(seconds, took.Seconds())
		}
		fmt.Printf("| %d | %.1f s | %d | %d |\n", channels, throwaway.Median(seconds), most.forStreams, most.all)
	}
	fmt.Println()
	return nil
}

type connections struct{ forStreams, all int }

// countConnections leaves out the backends of an earlier process, which may linger.
const countConnections = `SELECT count(*) FILTER (WHERE application_name IN ('pgherald listener', 'pgherald history')), count(*)
	FROM pg_stat_activity WHERE backend_type = 'client backend' AND backend_start > $1`

// reconnectTurn has every stream miss some messages, and come back at once to a process that has just started.
func (l *lab) reconnectTurn(ctx context.Context, channels []string, most *connections) (time.Duration, error) {
	c := newCrowd(*streams, channels, 1)
	defer c.disconnect()
	if err := l.missMessages(ctx, c, channels); err != nil {
		return 0, err
	}
	s, err := l.startPgherald(ctx)
	if err != nil {
		return 0, err
	}
	defer s.stop()
	counting, stopCounting := context.WithCancel(ctx)
	var counter errgroup.Group
	counter.Go(func() error {
		for ; counting.Err() == nil; time.Sleep(20 * time.Millisecond) {
			var now connections
			if err := l.conn.QueryRow(ctx, countConnections, s.started).Scan(&now.forStreams, &now.all); err != nil {
				return err
			}
			*most = connections{max(most.forStreams, now.forStreams), max(most.all, now.all)}
		}
		return nil
	})
	took, err := c.connect(ctx, s, *streams, missedMessages)
	stopCounting()
	return took, errors.Join(err, counter.Wait())
}

func (l *lab) missMessages(ctx context.Context, c *crowd, channels []string) error {
	s, err := l.startPgherald(ctx)
	if err != nil {
		return err
	}
	defer s.stop()
	if _, err := c.connect(ctx, s, calmly, 0); err != nil {
		return err
	}
	c.disconnect()
	err = l.publish(ctx, channels, 1, missedMessages)
	for staged := true; staged && err == nil; time.Sleep(50 * time.Millisecond) {
		err = l.conn.QueryRow(ctx, "SELECT staged > 0 FROM pgherald.channel_stats()").Scan(&staged)
	}
	return err
}

// manyChannels gives each stream 100 channels of its own, and sends 50,000 messages over all of them.
func (l *lab) manyChannels(ctx context.Context) error {
	fmt.Printf("| Distinct channels | Subscribed in | Messages per second |\n|--:|--:|--:|\n")
	for _, count := range []int{1000, *distinct / 5, *distinct} {
		if err := l.channelsTurn(ctx, l.newChannels(count), max(50_000/count, 1)); err != nil {
			return err
		}
	}
	fmt.Println()
	return nil
}

func (l *lab) channelsTurn(ctx context.Context, channels []string, messages int) error {
	const each = 100
	s, err := l.startPgherald(ctx)
	if err != nil {
		return err
	}
	defer s.stop()
	c := newCrowd(len(channels)/each, channels, each)
	defer c.disconnect()
	subscribing, err := c.connect(ctx, s, calmly, 0)
	if err != nil {
		return err
	}
	if _, err := c.await(each, func() error { return l.publish(ctx, channels, 1, 1) }); err != nil {
		return err
	}
	took, err := c.await(each*messages, func() (err error) {
		for position := 2; position <= 1+messages; position++ {
			for first := 0; first < len(channels) && err == nil; first += 1000 {
				err = l.publish(ctx, channels[first:min(first+1000, len(channels))], position, position)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	fmt.Printf("| %d | %.1f s | %.0f |\n", len(channels), subscribing.Seconds(), float64(len(channels)*messages)/took.Seconds())
	return nil
}
