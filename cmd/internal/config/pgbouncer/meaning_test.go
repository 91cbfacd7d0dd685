package pgbouncer

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestANumberThatMeansNotSetLeavesTheGlobalValue(t *testing.T) {
	const global = "[pgbouncer]\nmax_db_connections = 2\nmax_user_connections = 3\nserver_lifetime = 1800\nidle_transaction_timeout = 9\n"
	for _, unset := range []string{"0", "-1"} {
		ofDatabase := strings.ReplaceAll("max_db_connections=N server_lifetime=N pool_size=-1 min_pool_size=-1 reserve_pool=-1", "N", unset)
		ofRole := strings.ReplaceAll("max_user_connections=N idle_transaction_timeout=N pool_size=-1 query_wait_timeout=-1", "N", unset)
		got, err := convert(t, "[databases]\n* = "+ofDatabase+"\nshop = "+ofDatabase+"\n[users]\napp = "+ofRole+"\n"+global, "")
		if err != nil || strings.Contains(got.TOML, "\n[") {
			t.Fatalf("%s overrides something: %v\n%s", unset, err, got.TOML)
		}
		for _, want := range []string{"max_db_connections = 2\n", "max_user_connections = 3\n", `server_lifetime = "1800s"`} {
			if !strings.Contains(got.TOML, want) {
				t.Errorf("%s: no %s in\n%s", unset, want, got.TOML)
			}
		}
	}
	got, err := convert(t, "[databases]\nshop = min_pool_size=0 reserve_pool=0 query_wait_timeout=0", "")
	if err != nil || !strings.HasSuffix(got.TOML, "min_pool_size = 0\nreserve_pool_size = 0\nquery_wait_timeout = \"0s\"\n") {
		t.Errorf("a 0 that is a value was lost: %v\n%s", err, got.TOML)
	}
}

func TestLimitsOnClientsAreCarriedOver(t *testing.T) {
	got, err := convert(t, `[databases]
* = max_db_client_connections=5
inherits = max_db_client_connections=0
own = max_db_client_connections=6
[users]
inherits = max_user_client_connections=0
own = max_user_client_connections=7
[pgbouncer]
max_db_client_connections = 8
max_user_client_connections = 9`, "")
	const tables = `
[databases.inherits]
max_db_client_connections = 8

[databases.own]
max_db_client_connections = 6

[roles.own]
max_user_client_connections = 7
`
	if err != nil || !strings.HasSuffix(got.TOML, tables) ||
		!strings.Contains(got.TOML, "\nmax_db_client_connections = 5\nmax_user_client_connections = 9\n") {
		t.Errorf("%v\n%s", err, got.TOML)
	}
}

func TestOneDatabasesAuthUserOpensNoOther(t *testing.T) {
	const userFile = "[pgbouncer]\nauth_file = testdata/userlist.txt\n"
	for content, looksUp := range map[string]bool{
		"a = auth_user=u\nb = port=5432\n" + userFile:                   false,
		"a = port=5432\n* = auth_user=u\n" + userFile:                   false,
		"a = auth_user=u\nb = auth_user=u\n" + userFile:                 true,
		"a = auth_user=u\nb = port=5432\n" + userFile + "auth_user = u": true,
	} {
		got, err := convert(t, "[databases]\n"+content, "")
		warned := strings.Contains(strings.Join(got.Warnings, "\n"), "then add: auth_query")
		if err != nil || strings.Contains(got.TOML, "\nauth_query") != looksUp || warned == looksUp {
			t.Errorf("%q: %v\n%s", content, err, got.TOML)
		}
	}
}

func TestAChangeOfMeaningIsAWarning(t *testing.T) {
	rules := filepath.Join(t.TempDir(), "hba")
	const lines = "host all all 127.0.0.9/24 trust\nhost all all 10.0.0.1 255.0.0.0 trust\nhost all all ::1/64 md5\nhost real all 10.0.0.0/8 md5\n"
	if err := os.WriteFile(rules, []byte(lines), 0o600); err != nil {
		t.Fatal(err)
	}
	withRules := "[databases]\nalias = dbname=real\n[pgbouncer]\nauth_type = hba\nauth_hba_file = " + rules
	for content, wants := range map[string][]string{
		withRules: {"hba:1: trust: 127.0.0.9/24", "hba:2: trust: 10.0.0.1/8", "hba:3: md5: ::1/64", "!10.0.0.0/8 has", "!hba:4"},
		head:      {"looks every role up"},
		head + "ignore_startup_parameters = options":      {"ignore_startup_parameters"},
		head + "ignore_startup_parameters =":              {"!ignore_startup_parameters"},
		head + "peer_id = 1\n[peers]\n2 = host=a":         {"peer_id", "peers of 2"},
		head + "pool_idle_timeout = 60":                   {"!pool_idle_timeout"},
		head + "login_notify_message = Hello":             {"no such notice"},
		head + "max_packet_size = 1000\nresolv_conf = r":  {"max_packet_size", "resolv_conf"},
		head + "user = postgres\nlogfile = l\nsyslog = 0": {"user: left out", "logfile", "!syslog"},
		head + "server_reset_query = SELECT tidy()":       {"server_reset_query"},
		"[databases]\na = auth_user=u\nb = port=5432":     {"looked up for b too"},
		"[databases]\na = auth_query=q\nb = port=5432":    {"auth_query: now also holds for b"},
	} {
		got, err := convert(t, content, "")
		for _, want := range wants {
			text, absent := strings.CutPrefix(want, "!")
			if err != nil || strings.Contains(strings.Join(got.Warnings, "\n"), text) == absent {
				t.Errorf("%q: want %q, got %v, %q", content, want, err, got.Warnings)
			}
		}
	}
}

// PgBouncer refuses a role that its auth_file lacks, even if the account has that name.
func TestPeerRulesConvertWithAWarning(t *testing.T) {
	for line, want := range map[string]string{
		"local all all peer":       "or peer admits every role",
		"local all all peer map=m": `hba:1: the option "map" is not supported`,
		"host all all all peer":    "hba:1: peer needs the connection type local",
	} {
		rules := filepath.Join(t.TempDir(), "hba")
		if err := os.WriteFile(rules, []byte(line), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := convert(t, head+"auth_type = hba\nauth_hba_file = "+rules, "")
		if err != nil || !strings.Contains(strings.Join(got.Warnings, "\n"), want) {
			t.Errorf("%q: want %q, got %v, %q", line, want, err, got.Warnings)
		}
	}
}
