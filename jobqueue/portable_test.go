package jobqueue

import (
	"database/sql"
	"encoding/json"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/stdlib"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
)

func TestOnlyAFloatRefusesALongNumber(t *testing.T) {
	const long = `{"v": 1812345678901234567, "w": [0.123456789012345678], "x": 0.25}`
	var exact struct {
		V int64
		W []json.Number
		X float64
	}
	if err := decodeExactly([]byte(long), &exact); err != nil || exact.V != 1812345678901234567 || exact.W[0] != "0.123456789012345678" {
		t.Errorf("got %+v and %v", exact, err)
	}
	if err := decodeExactly([]byte(long), new(struct{ X any })); err != nil {
		t.Errorf("numbers that are not read gave %v", err)
	}
	for _, target := range []any{new(any), new(map[string]any), new(struct{ V *float64 }), new(struct{ W [1]float64 })} {
		if err := decodeExactly([]byte(long), target); err == nil || !strings.Contains(err.Error(), "12345678") {
			t.Errorf("%T gave %v", target, err)
		}
	}
}

func TestTextIsUTF8WhateverTheConnectionsEncoding(t *testing.T) {
	server := pgtest.Shared(t)
	name := pgtest.Database(t, server) + "_western"
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+name+" ENCODING WIN1252 TEMPLATE template0")
	oracle := sqltest.Session{T: t, DB: pgtest.Connect(t, server.DSN(name)+"&client_encoding=UTF8")}
	oracle.Exec(MigrationSQL())
	const text = `Zoë \ €`
	for _, mode := range []string{"cache_statement", "exec"} {
		conn := pgtest.Connect(t, server.DSN(name)+"&default_query_exec_mode="+mode)
		standard := sql.OpenDB(stdlib.GetConnector(*conn.Config()))
		job := Spec{Queue: mode, Kind: text, Args: text, Key: text, Tenant: text, Meta: Meta{"m": text}}
		id, err := Enqueue(t.Context(), conn, job)
		oracle.OK(err)
		_, err = EnqueueManySQL(t.Context(), standard, []Spec{job})
		oracle.OK(err)
		oracle.OK(standard.Close())
		oracle.Expect("2", `SELECT count(*) FROM pgherald.jobs
			WHERE queue = $1 AND $2 = ALL (ARRAY[kind, args #>> '{}', key, tenant, meta->>'m'])`, mode, text)

		record, err := Get(t.Context(), conn, id)
		oracle.OK(err)
		if record.Kind != text || *record.Key != text || string(record.Args) != `"Zoë \\ €"` || record.Result != nil || record.Worker != nil {
			t.Errorf("got %+v", record)
		}
		records, err := List(t.Context(), conn, Filter{Queue: mode, Key: text})
		if err != nil || len(records) != 2 {
			t.Errorf("got %d jobs and %v", len(records), err)
		}
	}
}
