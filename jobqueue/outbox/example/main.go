// Example takes an order from its transaction, through the outbox and NATS
// JetStream, to a consumer that ships it once although it hears of it twice.
//
//	go run ./jobqueue/outbox/example postgres://localhost/scratch nats://localhost:4222
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

const schema = `
CREATE SCHEMA IF NOT EXISTS shop;
CREATE TABLE IF NOT EXISTS shop.orders (id bigserial PRIMARY KEY, item text NOT NULL);
CREATE TABLE IF NOT EXISTS shop.shipments (order_id bigint NOT NULL);
CREATE TABLE IF NOT EXISTS shop.outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregate_id text NOT NULL, event_type text NOT NULL, payload jsonb NOT NULL)`

type orderPlaced struct {
	Order int64 `json:"order"`
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: example POSTGRES_DSN NATS_URL")
	}
	if err := run(context.Background(), os.Args[1], os.Args[2], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// placeOrder is the producer: the order and its event commit together or not at all.
func placeOrder(ctx context.Context, db *pgx.Conn, item string) (id int64, err error) {
	err = pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, "INSERT INTO shop.orders (item) VALUES ($1) RETURNING id", item).Scan(&id); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "INSERT INTO shop.outbox (aggregate_id, event_type, payload) VALUES ($1, 'order.placed', $2)",
			fmt.Sprint("order-", id), orderPlaced{id})
		return err
	})
	return id, err
}

// ship is the consumer: the inbox entry and the shipment commit together or not at all.
func ship(ctx context.Context, db *pgx.Conn, message jetstream.Msg) (first bool, err error) {
	var event orderPlaced
	if err := json.Unmarshal(message.Data(), &event); err != nil {
		return false, err
	}
	err = pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, "SELECT pgherald.once('shipping', $1)", message.Headers().Get(jetstream.MsgIDHeader)).Scan(&first)
		if err == nil && first {
			_, err = tx.Exec(ctx, "INSERT INTO shop.shipments VALUES ($1)", event.Order)
		}
		return err
	})
	return first, err
}

func run(ctx context.Context, dsn, natsURL string, out io.Writer) error {
	db, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	defer func() { _ = db.Close(ctx) }()
	if _, _, err := jobqueue.Migrate(ctx, db); err != nil {
		return err
	}
	if _, err := db.Exec(ctx, schema); err != nil {
		return err
	}
	broker, err := nats.Connect(natsURL)
	if err != nil {
		return err
	}
	defer broker.Close()
	consumer, err := subscribe(ctx, broker)
	if err != nil {
		return err
	}

	// The same as `pgherald relay --table shop.outbox --to nats://... --nats-subject shop --mode poll --backfill --delete-sent`.
	config := outbox.Config{Table: "shop.outbox", To: natsURL, NATSSubject: "shop", Mode: "poll", Backfill: true, DeleteSent: true}
	relay, err := outbox.New(db.Config(), config, nil)
	if err != nil {
		return err
	}
	group, running := errgroup.WithContext(ctx)
	running, stop := context.WithTimeout(running, time.Minute)
	group.Go(func() error { return relay.Run(running) })
	group.Go(func() error {
		defer stop()
		return orderAndShip(running, db, consumer, out)
	})
	if err := group.Wait(); err != nil {
		return err
	}
	// An application keeps its relay. This one would be left with nobody to run it.
	_, err = outbox.Drop(ctx, db.Config(), config)
	return err
}

func subscribe(ctx context.Context, broker *nats.Conn) (jetstream.Consumer, error) {
	js, err := jetstream.New(broker)
	if err != nil {
		return nil, err
	}
	stream, err := js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	if err != nil {
		return nil, err
	}
	return stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{Durable: "shipping", FilterSubject: "shop.order.placed"})
}

func orderAndShip(ctx context.Context, db *pgx.Conn, consumer jetstream.Consumer, out io.Writer) error {
	order, err := placeOrder(ctx, db, "teapot")
	if err != nil {
		return err
	}
	for delivery := 1; delivery <= 2; delivery++ {
		message, err := consumer.Next(jetstream.FetchContext(ctx))
		if err != nil {
			return err
		}
		first, err := ship(ctx, db, message)
		if err != nil {
			return err
		}
		_, printErr := fmt.Fprintf(out, "delivery %d of order %d: shipped=%t\n", delivery, order, first)
		if delivery == 1 {
			err = message.Nak() // as if the consumer had crashed between its commit and its acknowledgement
		} else {
			err = message.DoubleAck(ctx)
		}
		if err := errors.Join(err, printErr); err != nil {
			return err
		}
	}
	return nil
}
