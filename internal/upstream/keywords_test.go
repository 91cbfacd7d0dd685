package upstream

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func revocationList(t *testing.T, authority *testcert.Authority, lasts time.Duration, revoked ...testcert.Certificate) string {
	t.Helper()
	list := &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: time.Now().Add(-2 * time.Hour), NextUpdate: time.Now().Add(lasts)}
	for _, certificate := range revoked {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: certificate.TLS.Leaf.SerialNumber, RevocationTime: list.ThisUpdate})
	}
	signed := must(x509.CreateRevocationList(rand.Reader, list, authority.TLS.Leaf, authority.TLS.PrivateKey.(crypto.Signer)))
	path := filepath.Join(t.TempDir(), "0a1b2c3d.r0")
	if err := os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: signed}), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestKeywordsOfLibpqAreHonoured(t *testing.T) {
	t.Parallel()
	authority := testcert.NewAuthority(t)
	certificate := authority.Issue(t, "db.invalid")
	postgres := pgtest.Start(t, localpg.Options{Settings: map[string]string{"ssl": "on"}, Files: certificate.PostgresFiles()})
	const describe = "SELECT concat_ws(' ', current_setting('application_name'), coalesce(version, 'clear')) FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
	verified := "host=db.invalid hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=" + authority.CertFile
	revoking := revocationList(t, authority, time.Hour, certificate)

	for settings, want := range map[string]string{
		"hostaddr=127.0.0.1 sslmode=require": "pgherald TLSv1.3",
		"hostaddr=127.0.0.1 sslmode=disable keepalives=1 keepalives_idle=30 keepalives_interval=5 keepalives_count=3 tcp_user_timeout=9000": "pgherald clear",
		"host=127.0.0.1 gssencmode=disable sslcompression=0 load_balance_hosts=disable replication=false client_encoding=auto":              "pgherald TLSv1.3",
		"host=127.0.0.1 fallback_application_name=spare":                        "spare TLSv1.3",
		"host=127.0.0.1 fallback_application_name=spare application_name=named": "named TLSv1.3",
		"host=127.0.0.1 ssl_max_protocol_version=TLSv1.2":                       "pgherald TLSv1.2",
		"host=127.0.0.1 ssl_min_protocol_version=TLSv1.3":                       "pgherald TLSv1.3",
		verified:                         "pgherald TLSv1.3",
		verified + " host=other.invalid": "not other.invalid",
		verified + " sslcrl=" + revocationList(t, authority, time.Hour, authority.Issue(t)): "pgherald TLSv1.3",
		verified + " sslcrl=" + revoking:                                               "is revoked",
		verified + " sslmode=verify-ca sslcrldir=" + filepath.Dir(revoking):            "is revoked",
		verified + " sslcrl=" + revocationList(t, authority, -time.Hour):               "no current revocation list",
		verified + " sslcrl=" + revocationList(t, testcert.NewAuthority(t), time.Hour): "no current revocation list",
	} {
		server := must(New(fmt.Sprintf("port=%d user=postgres %s", postgres.Port, settings)))
		service, err := server.ConnectService(t.Context(), "")
		got := told(err)
		if err == nil {
			got = string(service.ExecParams(t.Context(), describe, nil, nil, nil, nil).Read().Rows[0][0])
			_ = service.Close(t.Context())
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", settings, got, want)
		}
		backend, backendErr := server.Connect(t.Context(), superuser)
		if (backendErr == nil) != (err == nil) {
			t.Errorf("%s: a backend gets %v, and a service connection %v", settings, backendErr, err)
		}
		if backendErr == nil {
			_ = backend.Close()
		}
	}
}

func TestEachHostGetsItsHostaddr(t *testing.T) {
	for dsn, want := range map[string]string{
		"host=db,db hostaddr=127.0.0.2,127.0.0.3 port=1,2": "db@127.0.0.2:1 127.0.0.2:1 db@127.0.0.3:2 127.0.0.3:2",
		"postgres:///app?hostaddr=::1&sslmode=require":     "@::1:5432",
	} {
		var got []string
		for _, route := range routesOf(&must(parseDSN(dsn)).Config) {
			if got = append(got, fmt.Sprint(route.Host, ":", route.Port)); route.TLSConfig != nil {
				got[len(got)-1] = route.TLSConfig.ServerName + "@" + got[len(got)-1]
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: got %s, want %s", dsn, got, want)
		}
	}
}

func TestKeywordsOfLibpqAreRefusedByName(t *testing.T) {
	for _, setting := range []string{
		"gssencmode=require", "gsslib=gssapi", "gssdelegation=1", "requirepeer=postgres", "requiressl=1", "replication=database",
		"load_balance_hosts=random", "oauth_client_secret=hunter2", "scram_client_key=hunter2", "sslkeylogfile=keys", "min_protocol_version=3.2",
		"keepalives_idle=soon", "ssl_min_protocol_version=SSLv3", "ssl_max_protocol_version=TLSv1.1", "sslcrl=absent.crl",
		"hostaddr=localhost", "hostaddr=127.0.0.1,127.0.0.2",
	} {
		keyword, _, _ := strings.Cut(setting, "=")
		if _, err := New("host=localhost " + setting); err == nil || !strings.Contains(err.Error(), keyword) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", setting, err)
		}
	}
	t.Setenv("PGGSSENCMODE", "require")
	if _, err := New("host=localhost"); err == nil || !strings.Contains(err.Error(), "PGGSSENCMODE") {
		t.Errorf("the variable was not refused: %v", err)
	}
	if _, err := New("host=localhost gssencmode=disable"); err != nil {
		t.Errorf("the DSN did not win over the variable: %v", err)
	}
}
