package rig

import (
	"strings"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// Patience is how long a client waits for a reply that is due. A flag may change it before the tests begin.
var Patience = pgtest.Patience

// Client is a raw client whose surprises fail the test. It is closed when the test ends.
type Client struct {
	*rawclient.Client
	T *testing.T
}

// Dial connects without logging in.
func Dial(t *testing.T, addr string) Client {
	t.Helper()
	c, err := rawclient.Dial(addr, Patience)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return Client{c, t}
}

// Connect logs in as the role postgres.
func Connect(t *testing.T, addr, database string, parameters ...string) Client {
	t.Helper()
	c := Dial(t, addr)
	if err := c.Login(database, parameters...).Err(); err != nil {
		t.Fatalf("connect: %v", err)
	}
	return c
}

// In returns the same connection for a subtest.
func (c Client) In(t *testing.T) Client { return Client{c.Client, t} }

// Login returns the replies to a login as the role postgres, which may fail.
func (c Client) Login(database string, parameters ...string) rawclient.Messages {
	return c.Start(rawclient.Version30, append([]string{"user", "postgres", "database", database}, parameters...)...)
}

// Run sends a query that must succeed.
func (c Client) Run(sql string) rawclient.Messages {
	c.T.Helper()
	reply := c.Query(sql)
	if err := reply.Err(); err != nil {
		c.T.Fatalf("%.200s: %v", sql, err)
	}
	return reply
}

// Value returns the first column of a query's rows, joined by commas.
func (c Client) Value(sql string) string {
	c.T.Helper()
	return strings.Join(c.Run(sql).Column(), ",")
}

// Expect ends the test unless the query gives want.
func (c Client) Expect(sql, want string) {
	c.T.Helper()
	if got := c.Value(sql); got != want {
		c.T.Fatalf("%s gave %q, want %q", sql, got, want)
	}
}

// Until repeats the query until it gives want.
func (c Client) Until(sql, want string) {
	c.T.Helper()
	pgtest.Eventually(c.T, sql+" gives "+want, func() bool { return c.Value(sql) == want })
}

// Hears requires that the next message is a notification with this payload.
func (c Client) Hears(payload string) {
	c.T.Helper()
	if m := c.Receive(); m.Kind != 'A' || m.Payload != payload {
		c.T.Fatalf("got %.300s, want the notification %q", m, payload)
	}
}
