package auth

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestMD5(t *testing.T) {
	t.Parallel()
	postgres := startPostgres(t, "md5")
	d := openDoor(t, Config{Upstream: serviceRole(postgres, "herald"), Mode: MD5}, nil)
	t.Run("logins are judged as by Postgres", func(t *testing.T) { compareLogins(t, postgres, d) })

	stored := func(role string) string {
		return scalar(t, postgres, "SELECT rolpassword FROM pg_authid WHERE rolname = '"+role+"'")
	}
	users := writeFile(t, fmt.Sprintf("\"alice\" %q\n\"legacy\" %q\n\"member\" \"pw\"\n", stored("alice"), stored("legacy")))
	listed := openDoor(t, Config{Upstream: serviceRole(postgres, "blind"), Mode: MD5, UserFile: users}, nil)
	for user, method := range map[string]string{"alice": "scram-sha-256", "legacy": "md5", "member": "md5"} {
		listed.expect(t, user, "wrong", "postgres", "28P01")
		listed.expect(t, user, stored(user), "postgres", "28P01")
		if got := logIn(listed.addr, user, "pw", "postgres", "require_auth="+method); got != "ok" {
			t.Errorf("%s by %s: %s", user, method, got)
		}
		listed.expectBackend(t, user)
	}

	t.Run("the console outlasts Postgres", func(t *testing.T) { testConsoleWithoutPostgres(t, postgres) })
}

// testConsoleWithoutPostgres stops the server.
func testConsoleWithoutPostgres(t *testing.T, postgres *localpg.Server) {
	users := writeFile(t, `"member" "pw"`+"\n"+`"no_role" "pw"`)
	doors := map[string]*door{}
	for _, mode := range []string{SCRAM, MD5, Password} {
		d := openDoor(t, Config{Upstream: serviceRole(postgres, "herald"), Mode: mode, UserFile: users, Query: defaultQuery}, nil)
		d.expect(t, "alice", "pw", "postgres", "ok")
		d.expect(t, "boss", "pw", consoleDatabase, "ok")
		d.expect(t, "no_role", "pw", consoleDatabase, "ok")
		d.expect(t, "no_role", "wrong", consoleDatabase, "28P01")
		d.expect(t, "no_role", "pw", "postgres", "28P01")
		doors[mode] = d
	}
	pgtest.Exec(t, postgres.DSN("postgres"), "ALTER ROLE boss PASSWORD 'changed'")
	for _, d := range doors {
		d.expect(t, "boss", "pw", consoleDatabase, "28P01")
	}
	postgres.Stop()
	for mode, d := range doors {
		for _, user := range []string{"alice", "member", "no_role"} {
			t.Run(mode+" "+user, func(t *testing.T) {
				t.Parallel()
				d.expect(t, user, "wrong", consoleDatabase, "28P01")
				d.expect(t, user, "pw", consoleDatabase, "ok")
			})
		}
		if last, _ := d.memory.recall("boss"); last.password != (remembered{}).password || parseCredential(last.entry.password).matches("boss", "pw") {
			t.Errorf("%s: a password that was refused is still remembered", mode)
		}
	}
}

const sampleRules = `local all all trust
host      all        postgres,herald 127.0.0.1/32 trust   # the test's own
host      "all"      all             all          reject
host      sameuser   all             127.0.0.1    255.255.255.255 trust
host      template1  alice           127.0.0.0/8  reject
host      all        alice           10.0.0.0/8   trust
host      all        alice           ::1/128      trust
hostssl   all        alice, bob      0.0.0.0/0    cert
hostnossl all        alice           all          scram-sha-256
hostssl   postgres   "with space"    all          md5 clientcert=verify-ca
host      replication carol          all          trust
host      postgres   carol \
                                     127.0.0.1/32 password
`

func TestRulesAndCertificatesAreJudgedAsByPostgres(t *testing.T) {
	t.Parallel()
	authority := testcert.NewAuthority(t)
	certificate := authority.Issue(t)
	files := certificate.PostgresFiles()
	files["root.crt"] = authority.CertPEM
	postgres := pgtest.Start(t, localpg.Options{Settings: map[string]string{"ssl": "on", "ssl_ca_file": "root.crt"}, Files: files, HBA: sampleRules})
	pgtest.Exec(t, postgres.DSN("postgres"), `CREATE USER herald SUPERUSER; CREATE USER alice PASSWORD 'pw'; CREATE USER bob; CREATE USER carol PASSWORD 'pw';
		SET password_encryption = md5; CREATE USER "with space" PASSWORD 'pw'`)
	secure := certificate.ServerConfig()
	secure.ClientCAs, secure.ClientAuth = authority.Pool, tls.VerifyClientCertIfGiven
	config := Config{Upstream: serviceRole(postgres, "herald"), Mode: HBA, HBAFile: writeFile(t, sampleRules), ClientCA: true}
	d := openDoor(t, config, secure)

	presenting := func(c testcert.Certificate) string {
		return "sslmode=require&sslcert=" + c.CertFile + "&sslkey=" + c.KeyFile
	}
	alice := presenting(authority.Issue(t, "alice"))
	outcomes := map[string]bool{}
	for _, route := range []string{"", "sslmode=require", alice, presenting(testcert.NewAuthority(t).Issue(t, "alice"))} {
		for _, user := range []string{"alice", "bob", "carol", "with space"} {
			for _, attempt := range [][2]string{{"pw", "postgres"}, {"wrong", "postgres"}, {"pw", "template1"}, {"pw", "all"}, {"", user}} {
				got, want := logIn(d.addr, user, attempt[0], attempt[1], route), logIn(postgres.Addr(), user, attempt[0], attempt[1], route)
				if outcomes[want[:min(len(want), 16)]] = true; got != want {
					t.Errorf("%s with %q, %.20s\n got %s\nwant %s", user, attempt, route, got, want)
				}
			}
		}
	}
	if len(outcomes) < 7 {
		t.Errorf("the cases reach too few of the outcomes: %v", outcomes)
	}

	t.Run("a rule about the console holds under both names", func(t *testing.T) {
		aliased := config
		aliased.ConsoleAlias, aliased.HBAFile = "pgbouncer", writeFile(t, "host pgbouncer all all reject\nhost all all all trust")
		openDoor(t, aliased, nil).expect(t, "alice", "", consoleDatabase, "28000 pg_hba.conf rejects")
	})

	t.Run("the mode cert", func(t *testing.T) {
		byCertificate := openDoor(t, Config{Upstream: config.Upstream, Mode: Cert, ClientCA: true}, secure)
		byCertificate.expect(t, "alice", "pw", "postgres", "28000 connection requires a valid client certificate")
		for user, want := range map[string]string{"alice": "ok", "bob": "28000 certificate authentication failed"} {
			if got := logIn(byCertificate.addr, user, "", "postgres", alice); !strings.HasPrefix(got, want) {
				t.Errorf("%s: got %s, want %s", user, got, want)
			}
		}
	})

	t.Run("settings that contradict each other change nothing", func(t *testing.T) {
		for want, bad := range map[string]Config{
			"--auth-hba-file":      {Mode: HBA},
			"--auth hba":           {Mode: Trust, HBAFile: config.HBAFile},
			"--client-tls-ca-file": {Mode: HBA, HBAFile: config.HBAFile},
			"file:1:":              {Mode: HBA, HBAFile: writeFile(t, "local all all ident")},
		} {
			if err := d.Reload(bad); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want a mention of %s", err, want)
			}
		}
		d.expect(t, "alice", "pw", "template1", "28000 pg_hba.conf rejects")
	})
}
