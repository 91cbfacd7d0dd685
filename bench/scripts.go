package main

import "strings"

const (
	habitClients = 16
	habitPool    = 8

	variables = "\\set aid random(1, 100000)\n\\set tenant random(1, 200)\n"
	read      = "SELECT abalance FROM pgbench_accounts WHERE aid = :aid;\n"

	// Options of pgbench.
	extended   = "--protocol=extended"
	preparing  = "--protocol=prepared"
	connecting = "--connect" // with SCRAM on both sides of the pooler
)

// habit is what an application sends for one request, as a pgbench script.
type habit struct {
	name, script string
	schema       string // is run first
	option       string // of pgbench
	services     int    // how many values of application_name share the clients, if several
	// These default to habitClients and habitPool.
	clients, pool int
	// requests is how many each client makes for a second of a turn, where connecting them all would take much of it.
	requests int

	environment, flags, pgbouncerLines []string
}

// habits count towards the mean.
var habits = []habit{
	{name: "simple", script: read},
	{name: "extended", script: read, option: extended},
	{name: "prepared", script: read, option: preparing},
	{name: "transaction", script: "BEGIN;\n" + read + "COMMIT;"},
	{name: "four-services", script: read, services: 4},
	{name: "tenant-local", script: "BEGIN;\nSELECT set_config('app.tenant', '' || :tenant, true);\n" + read + "COMMIT;"},
	{name: "tenant-session", script: "SELECT set_config('app.tenant', '' || :tenant, false);\n" + read + read},
	{name: "search-path", script: "SET search_path TO tenant_:tenant, public;\n" + read + read},
	{name: "timeout", script: "SET statement_timeout = 5000;\n" + read + "RESET statement_timeout;"},
	{name: "set-role", script: "SET ROLE pg_read_all_data;\n" + read + "RESET ROLE;"},
	{name: "reset-on-release", script: read + `SELECT pg_advisory_unlock_all() \; CLOSE ALL \; UNLISTEN * \; RESET ALL;`},
	{name: "discard-all", script: read + "DISCARD ALL;"},
	{name: "session-lock", script: "SELECT pg_try_advisory_lock(:aid);\n" + read + "SELECT pg_advisory_unlock_all();"},
	{name: "listen-and-query", script: "LISTEN quiet;\n" + read + read + read},
	{name: "thousand-rows", script: "SELECT * FROM pgbench_accounts WHERE aid BETWEEN :tenant AND :tenant + 999;"},
}

const join = `SELECT a.abalance, b.bbalance, t.tbalance FROM pgbench_accounts a JOIN pgbench_branches b USING (bid)
	JOIN pgbench_tellers t ON t.bid = b.bid AND t.tid = 1 + a.aid % 10 WHERE a.aid = :aid;
`

const orders = `CREATE TABLE orders(id bigserial PRIMARY KEY, account int REFERENCES pgbench_accounts, amount int);
	CREATE TABLE order_log(order_id bigint, at timestamptz);
	CREATE FUNCTION log_order() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO order_log VALUES (NEW.id, now()); RETURN NULL; END$$;
	CREATE TRIGGER log_order AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION log_order()`

// workloads do not. The write comes last, since its function changes what a scrub has to spare.
var workloads = []habit{
	{name: "connect", script: read, option: connecting},
	{name: "connect-and-set", option: connecting,
		script: "SET TIME ZONE 'UTC';\nSET client_min_messages TO warning;\nSET intervalstyle = iso_8601;\n" + read},
	{name: "web request", script: strings.Repeat(join, 6) + "\\sleep 20 ms", option: extended, clients: 500, pool: 20, requests: 3},
	// To the pooler, a client that is 0.5 ms away looks like one that pauses for that long.
	{name: "scarce backends", script: "SELECT pg_sleep(0.001);\n\\sleep 500 us"},
	{name: "scarce backends, prompt clients", script: "SELECT pg_sleep(0.001);\n\\sleep 150 us"},
	{name: "simple, with a pool of 16", script: read, pool: habitClients},
	{name: "simple, with 2 event loops", script: read, environment: []string{"GOMAXPROCS=4"}},
	{name: "simple, against `server_reset_query_always`", script: read, pgbouncerLines: []string{"server_reset_query_always = 1"}},
	{name: "extended, with `cache_unnamed_statements`", script: read, option: extended, flags: []string{"--cache-unnamed-statements"}},
	{name: "write", script: "INSERT INTO orders(account, amount) VALUES (:aid, :tenant);", schema: orders},
}
