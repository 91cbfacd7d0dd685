package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const patience = 2 * time.Minute

// crowd is many streams. Each checks that it gets its messages once and in order.
type crowd struct {
	ctx     context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
	members []*member
	due     atomic.Int64 // greetings and messages that have yet to come
	arrived chan time.Time
}

type member struct {
	channels []string
	cursor   []byte
	messages int
}

// newCrowd gives each stream the next few of the channels, in a circle.
func newCrowd(size int, channels []string, each int) *crowd {
	c := &crowd{arrived: make(chan time.Time, 1)}
	for i := range size {
		first := i * each % len(channels)
		c.members = append(c.members, &member{channels: channels[first : first+each]})
	}
	return c
}

// connect has so many streams on their way at a time. It returns how long it
// took until each had its greeting, and the messages that it had missed.
func (c *crowd) connect(ctx context.Context, s *server, atOnce, missed int) (time.Duration, error) {
	targets := make([]string, len(c.members))
	for i, m := range c.members {
		var err error
		if targets[i], err = s.target(m.channels); err != nil {
			return 0, err
		}
	}
	c.ctx, c.end = context.WithCancelCause(ctx)
	c.running.Add(len(c.members))
	slots := make(chan struct{}, atOnce)
	return c.await(1+missed, func() error {
		for i, m := range c.members {
			slots <- struct{}{}
			go func() {
				defer c.running.Done()
				free := sync.OnceFunc(func() { <-slots })
				defer free()
				c.end(c.follow(m, s, targets[i], free))
			}()
		}
		return nil
	})
}

func (c *crowd) disconnect() {
	if c.end != nil {
		c.end(nil)
		c.running.Wait()
	}
}

// await returns the time from the start of cause until each stream has had so many more arrivals.
func (c *crowd) await(each int, cause func() error) (time.Duration, error) {
	c.due.Store(int64(each * len(c.members)))
	began := time.Now()
	if err := cause(); err != nil {
		return 0, err
	}
	select {
	case at := <-c.arrived:
		return at.Sub(began), nil
	case <-c.ctx.Done():
		return 0, context.Cause(c.ctx)
	case <-time.After(patience):
		return 0, fmt.Errorf("%d deliveries are missing", c.due.Load())
	}
}

func (c *crowd) arrive() {
	if c.due.Add(-1) == 0 {
		c.arrived <- time.Now()
	}
}

func (c *crowd) follow(m *member, s *server, target string, greeted func()) error {
	conn, err := new(net.Dialer).DialContext(c.ctx, "tcp", s.addr)
	if err != nil {
		return err
	}
	context.AfterFunc(c.ctx, func() {
		_ = conn.(*net.TCPConn).SetLinger(0) // or the turns would run out of ports
		_ = conn.Close()
	})
	if _, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\nLast-Event-ID: %s\r\n\r\n", target, s.addr, m.cursor); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		line := lines.Bytes()
		_, number, isMessage := bytes.Cut(line, []byte("#"))
		cursor, isCursor := bytes.CutPrefix(line, []byte("id: "))
		switch {
		case isCursor:
			m.cursor = append(m.cursor[:0], cursor...)
		case isMessage:
			number, _, _ = bytes.Cut(number, []byte(`"`))
			if want := strconv.Itoa(m.messages/len(m.channels) + 1); string(number) != want {
				return fmt.Errorf("message %s came in the place of %s", number, want)
			}
			m.messages++
			c.arrive()
		case bytes.Contains(line, []byte(s.greeting)):
			greeted()
			c.arrive()
		}
	}
	return errors.Join(errors.New("a stream has ended"), lines.Err(), response.Body.Close())
}
