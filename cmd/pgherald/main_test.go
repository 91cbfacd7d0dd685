package main

import (
	"flag"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) {
	// The drills mostly wait for a timeout, and need no core meanwhile. The command line overrides this.
	_ = flag.Set("test.parallel", "6")
	pgtest.Main(m)
}
