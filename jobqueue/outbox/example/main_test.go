package main

import (
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/natstest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestEachOrderIsShippedOnce(t *testing.T) {
	dsn, broker := pgtest.Shared(t).DSN("postgres"), natstest.Start(t)
	var out strings.Builder
	for range 2 {
		if err := run(t.Context(), dsn, broker.URL, &out); err != nil {
			t.Fatal(err)
		}
	}
	const want = `delivery 1 of order 1: shipped=true
delivery 2 of order 1: shipped=false
delivery 1 of order 2: shipped=true
delivery 2 of order 2: shipped=false
`
	if out.String() != want {
		t.Errorf("the example printed:\n%s", &out)
	}
	var shipped string
	err := pgtest.Connect(t, dsn).QueryRow(t.Context(), "SELECT array_agg(order_id ORDER BY order_id)::text FROM shop.shipments").Scan(&shipped)
	if err != nil || shipped != "{1,2}" {
		t.Fatalf("shipped %s, %v", shipped, err)
	}
}
