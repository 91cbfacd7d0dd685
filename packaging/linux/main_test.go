package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
)

// The distributions' own tools read the packages. Nothing is installed.
func TestPackagesHoldTheirFilesAndDeclareTheirDependencies(t *testing.T) {
	dir := t.TempDir()
	binary := filepath.Join(dir, "binary")
	if err := os.WriteFile(binary, []byte("#!/bin/sh\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := writeAll(dir, "1.2.0-rc.1", "arm64", binary); err != nil {
		t.Fatal(err)
	}
	const deb, rpm = "pgherald_1.2.0~rc.1_arm64.deb", "pgherald-1.2.0~rc.1-1.aarch64.rpm"
	files := []string{`-rwxr-xr-x .*/usr/bin/pgherald$`, `-rw-r--r-- .*/system/pgherald.service$`, `/doc/pgherald/docs/operations.md$`}
	for _, check := range []struct{ command, want []string }{
		{[]string{"dpkg-deb", "--contents", deb}, append(files, `-rw-r----- .*/etc/pgherald/pgherald.toml$`)},
		{[]string{"dpkg-deb", "--info", deb, "control", "conffiles", "postinst"}, []string{
			`^Version: 1.2.0~rc.1$`, `^Depends: passwd, procps, ca-certificates, init-system-helpers$`, `^/etc/pgherald/pgherald.toml$`, "useradd",
		}},
		{[]string{"rpm", "--dbpath", dir, "-qplv", rpm}, append(files, `-rw-r----- .* root +pgherald .*/etc/pgherald/pgherald.toml$`)},
		{[]string{"rpm", "--dbpath", dir, "-qp", "--requires", "--scripts", rpm}, []string{
			`^shadow-utils$`, `^util-linux$`, `^ca-certificates$`, `^preinstall(?s:.*)useradd(?s:.*)^postinstall`,
		}},
		{[]string{"rpm", "--dbpath", dir, "-qpc", rpm}, []string{`^/etc/pgherald/pgherald.toml$`}},
	} {
		t.Run(check.command[0], func(t *testing.T) {
			if _, err := exec.LookPath(check.command[0]); err != nil {
				t.Skip("run .ci/install rpm:", err)
			}
			cmd := exec.Command(check.command[0], check.command[1:]...)
			cmd.Dir = dir
			output, err := cmd.CombinedOutput()
			for _, want := range check.want {
				if err != nil || !regexp.MustCompile("(?m)"+want).Match(output) {
					t.Errorf("%q: %v, and no match for %s in:\n%s", check.command, err, want, output)
				}
			}
		})
	}
}
