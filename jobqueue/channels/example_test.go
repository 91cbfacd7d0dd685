package channels_test

import (
	"context"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/jobqueue/channels"
)

func ExampleClient_Follow() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://app@127.0.0.1:6432/app")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	var cursor string // to resume after a restart, store it with the messages' effects
	for message, err := range channels.New(pool).Follow(ctx, "orders", channels.Start{Cursor: cursor}) {
		if err != nil {
			log.Print(err)
			return
		}
		fmt.Println(message.Payload, message.Cursor)
	}
}
