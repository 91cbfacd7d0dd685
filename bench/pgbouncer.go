package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// startPgBouncer adds the lines to its configuration, and prepared statements if its version has them.
func (l *lab) startPgBouncer(ctx context.Context, poolSize int, lines ...string) (p *pooler, version string, prepares bool, err error) {
	program := *pgbouncer
	if program == "" {
		if program, err = exec.LookPath("pgbouncer"); err != nil {
			program = "/usr/sbin/pgbouncer"
		}
	}
	output, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return nil, "", false, fmt.Errorf("install PgBouncer, or name it with -pgbouncer: %w", err)
	}
	version, _, _ = strings.Cut(string(output), "\n")
	var major, minor int
	if _, err := fmt.Sscanf(version, "PgBouncer %d.%d", &major, &minor); err != nil {
		return nil, "", false, fmt.Errorf("version %q: %w", version, err)
	}
	// It needs a descriptor for each client, and Go gives child processes the original, often low, limit unless it was set.
	var limit syscall.Rlimit
	if err := errors.Join(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit), syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)); err != nil {
		return nil, "", false, err
	}
	prepares = major > 1 || minor >= 21
	p, err = start(ctx, func(port int) (*exec.Cmd, error) {
		users, path := filepath.Join(l.dir, "users"), filepath.Join(l.dir, "pgbouncer.ini")
		config := fmt.Sprintf(`[databases]
* = host=127.0.0.1 port=%d
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = trust
auth_file = %s
pool_mode = transaction
default_pool_size = %d
max_client_conn = 2000
log_connections = 0
log_disconnections = 0
server_tls_sslmode = disable
%s
`, l.postgres.Port, port, users, poolSize, strings.Join(lines, "\n"))
		if prepares {
			config += "max_prepared_statements = 200\n"
		}
		if os.Geteuid() == 0 {
			config += "user = nobody\n"
		}
		return exec.CommandContext(ctx, program, "-q", path),
			errors.Join(os.WriteFile(users, []byte(`"postgres" ""`+"\n"), 0o644), os.WriteFile(path, []byte(config), 0o644))
	})
	return p, version, prepares, err
}

// writeCertificate makes a self-signed certificate that lasts as long as the lab.
func (l *lab) writeCertificate() (certificatePath, keyPath string, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	template := &x509.Certificate{DNSNames: []string{"localhost"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour)}
	certificate, badCertificate := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	encodedKey, badKey := x509.MarshalPKCS8PrivateKey(key)
	certificatePath, keyPath = filepath.Join(l.dir, "server.crt"), filepath.Join(l.dir, "server.key")
	return certificatePath, keyPath, errors.Join(badCertificate, badKey,
		os.WriteFile(certificatePath, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o644),
		os.WriteFile(keyPath, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: encodedKey}), 0o644))
}
