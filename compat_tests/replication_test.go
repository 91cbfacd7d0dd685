package compat_test

import (
	"strings"
	"testing"

	"github.com/jackc/pgproto3/v2"
)

func TestReplicationConnectionsPassThroughUnpooled(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("CREATE TABLE t(v text); CREATE PUBLICATION p FOR TABLE t")
	system := s.Direct.Value("SELECT system_identifier FROM pg_control_system()")
	writer := s.connect()
	writer.Run("BEGIN; SELECT 1") // the pool has nothing left

	physical := s.connect("replication", "true")
	physical.Expect("IDENTIFY_SYSTEM", system)
	requireReport(t, physical.Query("SELECT 1"), "ERROR", "0A000")

	logical := s.connect("replication", "database", "application_name", "follower")
	logical.Expect("SHOW application_name", "follower")
	logical.Run("CREATE_REPLICATION_SLOT " + s.Database + " TEMPORARY LOGICAL pgoutput")
	logical.Send(query("START_REPLICATION SLOT " + s.Database + " LOGICAL 0/0 (proto_version '1', publication_names 'p')"))
	if m := logical.Receive(); m.Kind != 'W' {
		t.Fatal(m)
	}
	writer.Run("INSERT INTO t VALUES ('replicated'); COMMIT")
	for m := logical.Receive(); !strings.Contains(m.Text, "replicated"); m = logical.Receive() {
		if m.Kind != 'd' {
			t.Fatal(m)
		}
	}
	if err := logical.Replies(&pgproto3.CopyDone{}).Err(); err != nil {
		t.Fatal(err)
	}
	logical.Close()
	s.Direct.Until("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
}
