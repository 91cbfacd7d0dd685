package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

// throughput lets the contenders make the same jobs in turn, and prints their medians.
func throughput(ctx context.Context, server *localpg.Server) error {
	names := append([]string{"bulk enqueue"}, modes...)
	rates := make([][]float64, len(names))
	for round := range *rounds {
		for turn := range names {
			i := (round + turn) % len(names)
			err := inFreshSchema(ctx, server, func(pool *pgxpool.Pool) (err error) {
				var took time.Duration
				if i == 0 {
					took, err = enqueueInBulk(ctx, pool)
				} else {
					took, err = relayBacklog(ctx, pool, names[i])
				}
				rates[i] = append(rates[i], float64(*events)/took.Seconds())
				return err
			})
			if err != nil {
				return err
			}
		}
	}
	for i, name := range names {
		slices.Sort(rates[i])
		median := rates[i][*rounds/2]
		fmt.Printf("%-12s  %6.0f jobs/s (%.0f to %.0f)  %.2f of bulk enqueue\n", name, median, rates[i][0], rates[i][*rounds-1], median/rates[0][*rounds/2])
	}
	return nil
}

// enqueueInBulk uses one connection and batches of 2,000, as the relay does.
func enqueueInBulk(ctx context.Context, pool *pgxpool.Pool) (time.Duration, error) {
	jobs := make([]jobqueue.Spec, *events)
	for n := range jobs {
		jobs[n] = jobqueue.Spec{Queue: "events", Kind: "event", Key: strconv.Itoa(n % aggregates), Args: json.RawMessage(fmt.Sprintf(`{"order": %d, "item": "teapot"}`, n))}
	}
	began := time.Now()
	for batch := range slices.Chunk(jobs, 2000) {
		if _, err := jobqueue.EnqueueMany(ctx, pool, batch); err != nil {
			return 0, err
		}
	}
	return time.Since(began), nil
}

// relayBacklog times a relay, with its start, through events that were committed one by one while it was stopped.
func relayBacklog(ctx context.Context, pool *pgxpool.Pool, mode string) (took time.Duration, err error) {
	if err := withRelay(ctx, pool, mode, func(context.Context, *outbox.Relay) error { return nil }); err != nil {
		return 0, err
	}
	_, err = pool.Exec(ctx, fmt.Sprintf(`DO $$ BEGIN FOR n IN 0..%d LOOP
		INSERT INTO outbox (aggregate_id, event_type, payload) VALUES (n %% %d, 'event', jsonb_build_object('order', n, 'item', 'teapot'));
		IF n < %[1]d THEN SET LOCAL synchronous_commit = off; END IF;
		COMMIT;
	END LOOP; END $$`, *events-1, aggregates))
	if err != nil {
		return 0, err
	}
	began := time.Now()
	err = withRelay(ctx, pool, mode, func(ctx context.Context, relay *outbox.Relay) error {
		err := until(ctx, func() bool { return relay.Stats().Relayed == int64(*events) })
		took = time.Since(began)
		return err
	})
	return took, err
}
