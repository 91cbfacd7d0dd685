package pgbouncer

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding/unicode"

	"github.com/pgherald/pgherald/internal/auth"
)

var options = Options{Password: auth.UserPassword}

func convert(t testing.TB, content, server string) (Result, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "a.ini")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	chosen := options
	chosen.Server = server
	return Convert(path, chosen)
}

func TestAnInstallationConvertsTheSameHoweverItWasSaved(t *testing.T) {
	t.Chdir("testdata")
	want, err := os.ReadFile("shop.toml")
	if err != nil {
		t.Fatal(err)
	}
	if got, err := Convert("shop.ini", options); err != nil || got.TOML != string(want) || len(got.Warnings) != 5 {
		t.Fatalf("%v, with %d warnings:\n%s", err, len(got.Warnings), got.TOML)
	}
	original, _ := os.ReadFile("shop.ini")
	windows := strings.ReplaceAll(string(original), "\n", " \r\n")
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	_, settings, _ := strings.Cut(string(want), "\n\n")
	for _, saved := range []string{"\ufeff" + windows, wide, strings.NewReplacer("[pgbouncer]", "[PgBouncer]", "pool_mode = transaction", "\tPool_Mode=Transaction").Replace(windows)} {
		if got, err := convert(t, saved, ""); err != nil || !strings.HasSuffix(got.TOML, settings) {
			t.Errorf("%.20q: %v\n%s", saved, err, got.TOML)
		}
	}
}

const head = "[databases]\n* = host=db\n[pgbouncer]\n"

func TestSettingsKeepTheirMeaningOrAreNamed(t *testing.T) {
	for content, wants := range map[string][]string{
		head: {`auth = "md5"`, `pool_mode = "session"`, "max_clients = 100", `query_wait_timeout = "120s"`, "listen = []", "CREATE ROLE pgherald"},
		head + "listen_addr = *\nauth_type = trust":                        {`listen = ["*:6432"]`, "add allow_remote_trust", "!\nallow_remote_trust"},
		head + "pool_mode = statement":                                     {`pool_mode = "transaction"`, "no statement mode"},
		head + "auth_query = SELECT 1":                                     {"!\nauth_query", "without auth_user"},
		head + "auth_type = hba\nauth_hba_file = h":                        {`auth_hba_file = "h"`, "will not start", "not in auth_file"},
		head + "auth_hba_file = h":                                         {"!\nauth_hba_file"},
		head + "auth_user = a\nauth_query = SELECT f($1)":                  {"upstream, postgres; what it reads must exist there"},
		head + "auth_user = a\nauth_query = SELECT f($1)\nauth_dbname = b": {"!must exist there"},
		head + "auth_file = absent.txt":                                    {"a.ini:4: auth_file: pgherald will not start"},
		head + "listen_addr = localhost":                                   {`add "[::1]:6432"`},
		"[databases]\napp = user=web password=a${b}c":                      {"password=a${b}c"},
		head + "listen_addr = 127.0.0.1, 0.0.0.0, ::":                      {`listen = ["0.0.0.0:6432"]`},
		head + "so_reuseport = 1":                                          {"so_reuseport = true", "uses all cores"},
		head + "auth_type = plain":                                         {`auth = "password"`, "not in auth_file"},
		head + "max_prepared_statements = 0":                               {"!\nmax_prepared_statements"},
		head + "colour = blue\n[peers]\n1 = host=a":                        {"a.ini:4: colour: left out", "a.ini:6: peers of 1: left out"},
		head + "tcp_keepidle = 30\nserver_connect_timeout = 0.5\nserver_tls_sslmode = verify-full\nserver_tls_ca_file = a b\nserver_tls_protocols = tlsv1.3": {
			"connect_timeout=1 keepalives_idle=30 sslmode=verify-full sslrootcert='a b' ssl_min_protocol_version=TLSv1.3",
		},
		head + "client_tls_sslmode = verify-full\nclient_tls_ca_file = c":                          {`client_tls_ca_file = "c"`, `client_tls_sslmode = "verify-full"`},
		head + "client_tls_sslmode = prefer\nclient_tls_cert_file = c":                             {`client_tls_cert_file = "c"`, "!\nclient_tls_sslmode"},
		"[databases]\napp = user=web password='a b'":                                               {"host=/tmp port=5432 user=web password='a b' dbname=app", "user of app: left out", "serves only those listed"},
		"[databases]\napp = user=web password=md5ac4bbe016b808c3c0b816981f240dcae":                 {"user=web dbname=app", "in plain text"},
		"[databases]\na = auth_user=one\nb = auth_user=two dbname=c\n[pgbouncer]\nauth_dbname = b": {"user=one dbname=c", "auth_user of b: left out"},
	} {
		got, err := convert(t, content, "")
		for _, want := range wants {
			if text, absent := strings.CutPrefix(want, "!"); err != nil || strings.Contains(got.TOML, text) == absent {
				t.Errorf("%q: want %q, got %v\n%s", content, want, err, got.TOML)
			}
		}
	}
}

func TestOneOfSeveralServersCanBeChosen(t *testing.T) {
	const content = "[databases]\na = host=one\nb = host=two port=5433\nc = host=ONE pool_size=3\n"
	if _, err := convert(t, content, "three:5432"); err == nil || !strings.Contains(err.Error(), "--server one:5432   for a, c\n  --server two:5433   for b") {
		t.Error(err)
	}
	got, err := convert(t, content, "two:5433")
	if err != nil || !strings.Contains(got.TOML, "host=two port=5433") || strings.Contains(got.TOML, "[databases.c]") ||
		strings.Contains(got.TOML, "cluster") {
		t.Errorf("%v\n%s", err, got.TOML)
	}
}

func TestAServerIsChosenAsTheFileSpellsIt(t *testing.T) {
	for server, want := range map[string]string{"localhost:5433": "dbname=a", "127.0.0.1:5433": "dbname=a", "Far:5432": "dbname=b"} {
		got, err := convert(t, "[databases]\na = host=localhost port=5433\nb = host=Far\n", server)
		if err != nil || !strings.Contains(got.TOML, want) {
			t.Errorf("%s: %v\n%s", server, err, got.TOML)
		}
	}
}

func TestAnApplicationsRoleDoesNotBecomeAnAdminUnnoticed(t *testing.T) {
	for content, want := range map[string]bool{
		"[databases]\napp = user=web": true, "[databases]\napp = user=web\n[pgbouncer]\nadmin_users = ops": false, head: false,
	} {
		got, err := convert(t, content, "")
		if err != nil || strings.Contains(strings.Join(got.Warnings, "\n"), "steer the console") != want {
			t.Errorf("%q: %v, %q", content, err, got.Warnings)
		}
	}
}

func TestFaultsNameTheirLine(t *testing.T) {
	for line, want := range map[string]string{
		"pool_mode = fast": "not session", "default_pool_size = many": "whole number", "server_lifetime = 1h": "seconds", "so_reuseport = yes": "0 or 1",
		"auth_type = kerberos": "not a method", "auth_type = hba": "needs auth_hba_file", "client_tls_sslmode = on": "not one of",
		"admin_users = ops ; and more": "comment", "listen_addr = * # all": "comment", "admin_users = a,\u00a0b": "U+00A0", "admin_users = zo\xeb": "UTF-8",
		"admin_users = ${OWNER}": "template", "auth_file = /etc/${APP}/users": "template", "listen_addr = {{ address }}": "template", "{% if tls %}": "template", "pool_mode = <%= mode %>": "template",
		"hunter2": "expected key = value", "[servers]": "no section", "%include absent.ini": "working directory",
	} {
		_, err := convert(t, head+line, "")
		if err == nil || !strings.Contains(err.Error(), "a.ini:4: ") || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
	circle := filepath.Join(t.TempDir(), "circle.ini")
	if err := os.WriteFile(circle, []byte("%include "+circle), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Convert(circle, options); err == nil || !strings.Contains(err.Error(), "nested") {
		t.Error(err)
	}
}

func FuzzWhatIsPrintedIsTOML(f *testing.F) {
	f.Add("'a\"\\\x01' = dbname='\x7f''' pool_size=1\n[users]\n\"é.x\" = pool_mode=session")
	f.Fuzz(func(t *testing.T, content string) {
		if strings.Contains(content, "%include") || strings.Contains(strings.ToLower(content), "auth_file") {
			return // these would read files that the test did not write
		}
		if got, err := convert(t, "[databases]\n"+content, ""); err == nil {
			if err := toml.Unmarshal([]byte(got.TOML), new(map[string]any)); err != nil {
				t.Fatalf("%v:\n%s", err, got.TOML)
			}
		}
	})
}
