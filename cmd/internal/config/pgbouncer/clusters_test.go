package pgbouncer

import (
	"strings"
	"testing"
)

func TestEachServerBecomesACluster(t *testing.T) {
	got, err := convert(t, `[databases]
reports = host=dw dbname=facts auth_user=analyst pool_size=3
* = host=main pool_size=7
shop = host=MAIN
default = host=main port=5433
more = host=dw auth_user=analyst
[pgbouncer]
auth_file = testdata/userlist.txt
server_tls_sslmode = require
tcp_keepidle = 30`, "")
	const common = " connect_timeout=15 keepalives_idle=30 sslmode=require\"\n"
	const tables = `
[clusters.reports]
upstream = "host=dw port=5432 user=analyst dbname=facts` + common + `auth_file = "testdata/userlist.txt"
auth_query = "` + defaultAuthQuery + `"

[clusters.default_2]
upstream = "host=main port=5433 user=pgherald dbname=default` + common + `auth_file = "testdata/userlist.txt"

[databases.reports]
cluster = "reports"
dbname = "facts"
pool_size = 3

[databases.shop]
pool_size = 20

[databases.default]
cluster = "default_2"
pool_size = 20

[databases.more]
cluster = "reports"
pool_size = 20
`
	if err != nil || !strings.HasSuffix(got.TOML, tables) {
		t.Fatalf("%v\n%s", err, got.TOML)
	}
	for text, want := range map[string]int{
		"\nupstream = \"host=main port=5432 user=pgherald dbname=shop" + common: 1,
		"\nauth_query": 1, "docs/replicas.md": 1, "tcp_keepidle: ": 1, "upstream of default_2: pgherald needs a role": 1, "left out": 0,
		"max_clients to itself": 1,
	} {
		if n := strings.Count(got.TOML, text); n != want {
			t.Errorf("%q stands %d times in\n%s", text, n, got.TOML)
		}
	}
}

func TestAClustersNameIsValidAndItsOwn(t *testing.T) {
	long := strings.Repeat("x", 63)
	got, err := convert(t, "[databases]\na = host=a\n\"b c\" = host=b\nb_c = host=c\n"+long+" = host=d", "")
	for _, name := range []string{"b_c", "b_c_2", long[:50]} {
		if err != nil || !strings.Contains(got.TOML, "[clusters."+name+"]") {
			t.Errorf("no %s: %v\n%s", name, err, got.TOML)
		}
	}
}

func TestAClusterLooksRolesUpOnItsOwnServer(t *testing.T) {
	got, err := convert(t, "[databases]\na = host=one dbname=logins\nb = host=two\n[pgbouncer]\nauth_user = u\nauth_dbname = a", "")
	for _, want := range []string{"host=one port=5432 user=u dbname=logins", "host=two port=5432 user=u dbname=b", "on another server than b"} {
		if err != nil || !strings.Contains(got.TOML, want) {
			t.Errorf("no %s: %v\n%s", want, err, got.TOML)
		}
	}
}

func TestAGlobalFaultIsToldOnceForAllClusters(t *testing.T) {
	_, err := convert(t, "[databases]\na = host=one\nb = host=two\n[pgbouncer]\nserver_tls_sslmode = on", "")
	if err == nil || strings.Count(err.Error(), "server_tls_sslmode") != 1 {
		t.Error(err)
	}
}
