package main

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// waits are the times that requests took, in ms and in ascending order.
type waits []float64

func (w waits) median() float64  { return w[len(w)/2] }
func (w waits) p99() float64     { return w[len(w)*99/100] }
func (w waits) longest() float64 { return w[len(w)-1] }

// timeRequests makes each request once in every interval, or back to back if that is 0, until ctx ends.
// One that its predecessor delays counts from when it was due, so that a stall weighs as much as it lasts.
func timeRequests(ctx context.Context, interval time.Duration, requests ...func() error) (waits, error) {
	each := make([]waits, len(requests))
	group, ctx := errgroup.WithContext(ctx)
	for i, request := range requests {
		group.Go(func() error {
			for due := time.Now(); len(each[i]) == 0 || ctx.Err() == nil; due = due.Add(interval) {
				if early := time.Until(due); early > 0 || interval == 0 {
					time.Sleep(early)
					due = time.Now()
				}
				if err := request(); err != nil {
					return err
				}
				each[i] = append(each[i], time.Since(due).Seconds()*1000)
			}
			return nil
		})
	}
	err := group.Wait()
	all := slices.Concat(each...)
	slices.Sort(all)
	return all, err
}

// running returns a request for each client.
func running(sql string, clients []*client) (requests []func() error) {
	for _, c := range clients {
		requests = append(requests, func() error { return c.exec(sql) })
	}
	return requests
}
