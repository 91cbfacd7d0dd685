package compat_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
)

func TestOutsideABlockTheProcessIDIsTheAnnouncedOne(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	c := s.connect()
	id := fmt.Sprint(c.ProcessID())
	for _, sql := range []string{
		"SELECT pg_backend_pid()", "select pg_catalog.pg_backend_pid() AS pid, version()", "SELECT pg_backend_pid()::text",
		"WITH t AS (SELECT 1) SELECT DISTINCT pg_backend_pid(), * FROM t", "PREPARE q AS SELECT pg_backend_pid()\x00EXECUTE q",
		"SELECT pg_backend_pid(), repeat('x', 3000000)",
	} {
		first, last, prepared := strings.Cut(sql, "\x00")
		if prepared {
			c.Run(first)
			sql = last
		}
		c.Expect(sql, id)
	}
	c.Replies(&pgproto3.Parse{Name: "s", Query: "SELECT pg_backend_pid()"}, &pgproto3.Sync{})
	reply := c.Replies(&pgproto3.Bind{PreparedStatement: "s", ResultFormatCodes: []int16{1}}, &pgproto3.Execute{}, &pgproto3.Sync{})
	if want := string(binary.BigEndian.AppendUint32(nil, c.ProcessID())); !slices.Equal(reply.Column(), []string{want}) {
		t.Errorf("in binary: %v", reply)
	}
	c.Expect("SELECT count(*) FROM pg_stat_activity WHERE pid = pg_backend_pid()", "1")
}

func TestABackendWhoseIDWasReadInABlockServesNobodyElse(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]func(rig.Client) rawclient.Messages{
		"in a query": func(c rig.Client) rawclient.Messages { return c.Run("BEGIN; SELECT pg_backend_pid()") },
		"in a batch": func(c rig.Client) rawclient.Messages {
			return c.Replies(&pgproto3.Parse{Query: "BEGIN"}, &pgproto3.Bind{}, &pgproto3.Execute{},
				&pgproto3.Parse{Query: "SELECT pg_backend_pid()"}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Sync{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, poolOf(1))
			reader, other := s.connect(), s.connect()
			id := read(reader).Column()[0]
			reader.Expect("SELECT count(*) > 0 FROM pg_locks WHERE pid = "+id, "t")
			reader.Run("COMMIT")
			reader.Expect("SELECT pg_backend_pid() = "+id, "t")
			other.Expect("SELECT pg_backend_pid() = "+id, "f")
			s.Direct.Until("SELECT count(*) FROM pg_stat_activity WHERE pid = "+id, "0")
		})
	}
}
