package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/token"
)

const (
	peerCommand = "centrifuge"
	secret      = "the benchmark's secret, of 32 bytes"
)

// server is a running process.
type server struct {
	addr    string
	cmd     *exec.Cmd
	started time.Time
	// target is what a stream asks for, and greeting is in the first line that tells it that it is subscribed.
	target   func(channels []string) (string, error)
	greeting string
}

func (l *lab) startPgherald(ctx context.Context) (*server, error) {
	s := &server{greeting: "data: {}", target: func(channels []string) (string, error) {
		grant := token.Grant{Database: "postgres", Channels: channels, Expires: time.Now().Add(time.Hour)}
		signed, err := token.Sign(token.Options{Secret: secret}, grant)
		return "/events?" + url.Values{"channel": channels, "token": {signed}}.Encode(), err
	}}
	return s, s.start(ctx, func() *exec.Cmd {
		return exec.CommandContext(ctx, *binary, "serve", "--upstream", l.postgres.DSN("postgres"), "--listen", "127.0.0.1:0",
			"--auth", "trust", "--log-level", "error", "--events-listen", s.addr, "--events-jwt-secret", secret)
	})
}

func (l *lab) startPeer(ctx context.Context, channels []string) (*server, error) {
	s := &server{greeting: `"connect":`, target: func(channels []string) (string, error) {
		command, err := json.Marshal(map[string]any{"id": 1, "connect": map[string]string{"token": channels[0]}})
		return "/?cf_connect=" + url.QueryEscape(string(command)), err
	}}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return s, s.start(ctx, func() *exec.Cmd {
		return exec.CommandContext(ctx, self, append([]string{peerCommand, s.addr, l.postgres.DSN("postgres")}, channels...)...)
	})
}

func (s *server) start(ctx context.Context, command func() *exec.Cmd) error {
	port, err := localpg.FreePort()
	if err != nil {
		return err
	}
	s.addr = "127.0.0.1:" + strconv.Itoa(port)
	s.cmd, s.started = command(), time.Now()
	// As a service has: Linux shares the processors by session.
	s.cmd.SysProcAttr, s.cmd.Stderr = &syscall.SysProcAttr{Setsid: true}, os.Stderr
	if err := s.cmd.Start(); err != nil {
		return err
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.addr)
		if err == nil {
			return conn.Close()
		}
		if time.Now().After(deadline) || ctx.Err() != nil {
			s.stop()
			return fmt.Errorf("%s did not start: %w", s.cmd.Path, err)
		}
	}
}

func (s *server) stop() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait() // reports the signal
}

func (s *server) residentKiB() (float64, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", s.cmd.Process.Pid))
	if err != nil {
		return 0, err
	}
	pages, err := strconv.Atoi(strings.Fields(string(text))[1])
	return float64(pages*os.Getpagesize()) / 1024, err
}

// servePeer takes an address, a DSN and channels. It uses the library's defaults and its handler
// for server-sent events, and does less than pgherald: it checks no token, and keeps no history.
func servePeer(args []string) error {
	ctx := context.Background()
	node, err := centrifuge.New(centrifuge.Config{})
	if err != nil {
		return err
	}
	node.OnConnecting(func(_ context.Context, event centrifuge.ConnectEvent) (centrifuge.ConnectReply, error) {
		channel := map[string]centrifuge.SubscribeOptions{event.Token: {}}
		return centrifuge.ConnectReply{Credentials: &centrifuge.Credentials{}, Subscriptions: channel}, nil
	})
	if err := node.Run(); err != nil {
		return err
	}
	conn, err := pgx.Connect(ctx, args[1])
	if err != nil {
		return err
	}
	var listen strings.Builder
	for _, channel := range args[2:] {
		listen.WriteString("LISTEN " + pgx.Identifier{channel}.Sanitize() + ";")
	}
	if _, err := conn.Exec(ctx, listen.String()); err != nil {
		return err
	}
	failures := make(chan error, 2)
	go func() { failures <- bridge(ctx, conn, node) }()
	// The streams send nothing, so they cannot answer pings.
	handler := centrifuge.NewSSEHandler(node, centrifuge.SSEConfig{PingPongConfig: centrifuge.PingPongConfig{PongTimeout: -1}})
	go func() { failures <- http.ListenAndServe(args[0], handler) }()
	return <-failures
}

func bridge(ctx context.Context, conn *pgx.Conn, node *centrifuge.Node) error {
	for {
		notification, err := conn.WaitForNotification(ctx)
		if err != nil {
			return err
		}
		data, err := json.Marshal(notification.Payload)
		_, failure := node.Publish(notification.Channel, data)
		if err := errors.Join(err, failure); err != nil {
			return err
		}
	}
}
