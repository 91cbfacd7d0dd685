package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/pgherald/pgherald/jobqueue/outbox"
)

func (s *server) newRelays() error {
	for i, section := range s.fixed.Relays {
		err := s.fixed.Clusters.checkName(section.Cluster)
		if err == nil {
			err = s.clusterNamed(section.clusterName()).addRelay(section.Config)
		}
		if err != nil {
			return fmt.Errorf("[[relay]] number %d: %w", i+1, err)
		}
	}
	return nil
}

func (c *cluster) addRelay(config outbox.Config) error {
	relay, err := outbox.New(relayConnection(c.trust, config), config, c.log)
	if err != nil {
		return err
	}
	if stats := relay.Stats(); hasRelay(c.relays, stats) {
		return fmt.Errorf("database %q already has a relay named %q", stats.Database, stats.Name)
	}
	c.relays = append(c.relays, relay)
	c.revivals = append(c.revivals, make(chan struct{}, 1))
	return nil
}

func hasRelay(relays []*outbox.Relay, like outbox.Stats) bool {
	return slices.ContainsFunc(relays, func(r *outbox.Relay) bool {
		return r.Stats().Name == like.Name && r.Stats().Database == like.Database
	})
}

// runRelay never fails: a relay that has stopped is no reason to cut the clients off.
func (c *cluster) runRelay(ctx context.Context, relay *outbox.Relay, revive <-chan struct{}) error {
	for ctx.Err() == nil {
		err := relay.Run(ctx)
		if err == nil {
			break
		}
		stats := relay.Stats()
		c.log.Error("a relay has stopped", "relay", stats.Name, "database", stats.Database, "error", err)
		if errors.Is(err, outbox.ErrGap) {
			revive = nil // a routine reload must not pass over lost events
		} else {
			c.log.Info("a reload starts the relay again", "relay", stats.Name, "database", stats.Database)
		}
		watching, stopWatching := context.WithCancel(ctx)
		var watcher sync.WaitGroup
		watcher.Go(func() { relay.WatchSlot(watching) })
		select {
		case <-revive:
		case <-ctx.Done():
		}
		stopWatching()
		watcher.Wait()
	}
	return nil
}

// reviveRelays starts the relays that have stopped. One that is just stopping gets another try too.
func (c *cluster) reviveRelays() {
	for _, revive := range c.revivals {
		select {
		case revive <- struct{}{}:
		default:
		}
	}
}
