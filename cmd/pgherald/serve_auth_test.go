package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func TestRulesAndClientCertificatesFromTheCommandLine(t *testing.T) {
	t.Parallel()
	authority := testcert.NewAuthority(t)
	server, client := authority.Issue(t), authority.Issue(t, "postgres")
	rules, sockets := configFile(t, "local all all reject\nhostssl all all 127.0.0.1/32 cert\n"), t.TempDir()
	args := []string{"--client-tls-cert-file", server.CertFile, "--client-tls-key-file", server.KeyFile, "--client-tls-ca-file", authority.CertFile}
	certified := fmt.Sprintf("&sslmode=require&sslcert=%s&sslkey=%s", client.CertFile, client.KeyFile)
	try := func(dsn string) string { return fmt.Sprint(selectOnce(patiently(t), dsn)) }

	p := serveShared(t, append(args, "--auth", "hba", "--auth-hba-file", rules, "--unix-socket-dir", sockets)...)
	_, port, _ := strings.Cut(p.Addr, ":")
	wantText(t, try(p.DSN("postgres")+certified), "<nil>")
	wantText(t, try(p.DSN("postgres")+"&sslmode=require"), "requires a valid client certificate")
	wantText(t, try(p.DSN("postgres")), "no pg_hba.conf entry")
	wantText(t, try("user=postgres host="+sockets+" port="+port), `rejects connection for host "[local]"`)
	if err := os.WriteFile(rules, []byte("host all all all trust"), 0o600); err != nil {
		t.Fatal(err)
	}
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("reloaded")
	wantText(t, try(p.DSN("postgres")), "<nil>")

	p = serveShared(t, append(args, "--client-tls-sslmode", "verify-ca")...)
	wantText(t, try(p.DSN("postgres")+certified), "<nil>")
	wantText(t, try(p.DSN("postgres")), "requires TLS")
	if selectOnce(patiently(t), p.DSN("postgres")+"&sslmode=require") == nil {
		t.Error("a client without a certificate got in")
	}
}

func TestEverySubcommandRefusesAKeywordThatItCannotHonour(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"serve", "doctor", "migrate", "jobs stats", "relay --table t --to jobs:q"} {
		_, stderr, _ := cmdtest.Run(t, append(strings.Fields(command), "--upstream", pgtest.Shared(t).DSN("postgres")+"&gssencmode=require")...)
		wantText(t, stderr, "gssencmode is not supported")
	}
}

// No systemd runs in a test, so this starts the binary as the unit would, and judges its end by the unit's rules.
func TestTheUnitRestartsACrashAndNotAFaultInTheSettings(t *testing.T) {
	t.Parallel()
	unit := map[string]string{}
	for _, line := range regexp.MustCompile(`(?m)^(\w+)=(.*)$`).FindAllStringSubmatch(readRepositoryFile(t, "packaging/pgherald.service"), -1) {
		unit[line[1]] = line[2]
	}
	asService := func(args ...string) *exec.Cmd {
		cmd := cmdtest.Command(patiently(t), t, append([]string{"serve", "--upstream", pgtest.Shared(t).DSN("postgres"), "--listen", anyLoopbackPort}, args...)...)
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", "ulimit -c " + unit["LimitCORE"] + ` && exec "$@"`, "sh"}, cmd.Args...)
		cmd.Env = append(cmd.Env, unit["Environment"])
		return cmd
	}
	restarted := func(err error) bool {
		return err != nil && unit["Restart"] == "on-failure" && fmt.Sprint(exitStatus(err)) != unit["RestartPreventExitStatus"]
	}
	if err := asService("--pool-size", "0").Run(); err == nil || restarted(err) {
		t.Errorf("a fault in the settings ends with %v", err)
	}

	cmd := asService()
	log, err := cmd.StderrPipe()
	if err != nil || cmd.Start() != nil {
		t.Fatal("cannot start the binary", err)
	}
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if strings.Contains(lines.Text(), "msg=ready") {
			_ = cmd.Process.Signal(syscall.SIGSEGV) // the runtime ends this as it ends a panic
		}
	}
	if err := cmd.Wait(); !restarted(err) || !strings.Contains(err.Error(), "abort") {
		t.Errorf("a crash ends with %v", err)
	}
}
