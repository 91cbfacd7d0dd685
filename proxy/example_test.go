package proxy_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/proxy"
)

// A pooler inside a program, and a client that listens through it.
func ExampleOpen() {
	server, err := proxy.Open(proxy.Config{Upstream: os.Getenv("DATABASE_URL"), Auth: "trust"}, proxy.Settings{Pool: proxy.PoolSettings{Size: 4}})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- server.Run(ctx, listener) }()

	conn, err := pgx.Connect(ctx, "postgres://postgres@"+listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	if _, err := conn.Exec(ctx, "LISTEN news; NOTIFY news, 'hello'"); err != nil {
		log.Fatal(err)
	}
	heard, err := conn.WaitForNotification(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(heard.Payload)
	_ = conn.Close(ctx)

	stop()
	fmt.Println(<-stopped)
	// Output:
	// hello
	// <nil>
}
