package localpg

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
)

// BinVariable names the environment variable that selects a Postgres installation.
const BinVariable = "PGHERALD_PG_BIN"

// Where package managers put the server programs, which are often not on PATH.
var installPatterns = []string{
	"/usr/lib/postgresql/*/bin",
	"/usr/pgsql-*/bin",
	"/opt/homebrew/opt/postgresql*/bin",
	"/usr/local/opt/postgresql*/bin",
}

// FindBin returns the directory that holds initdb and postgres: the one that
// BinVariable names, else the one on PATH, else the newest in the usual places.
func FindBin() (string, error) {
	if dir := os.Getenv(BinVariable); dir != "" {
		if !hasServer(dir) {
			return "", fmt.Errorf("%s=%s does not hold initdb and postgres", BinVariable, dir)
		}
		return filepath.Abs(dir)
	}
	if path, err := exec.LookPath("initdb"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil && hasServer(filepath.Dir(path)) {
			return filepath.Dir(path), nil
		}
	}
	for _, pattern := range installPatterns {
		dirs, _ := filepath.Glob(pattern) // the patterns are well formed
		for _, dir := range slices.Backward(dirs) {
			if hasServer(dir) {
				return dir, nil
			}
		}
	}
	return "", fmt.Errorf("no Postgres server programs found: install Postgres, or set %s to the directory of initdb", BinVariable)
}

func hasServer(dir string) bool {
	_, noInitdb := os.Stat(filepath.Join(dir, "initdb"))
	_, noPostgres := os.Stat(filepath.Join(dir, "postgres"))
	return noInitdb == nil && noPostgres == nil
}

func unprivilegedAccount() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	for _, name := range []string{"postgres", "nobody"} {
		account, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, badUID := strconv.ParseUint(account.Uid, 10, 32)
		gid, badGID := strconv.ParseUint(account.Gid, 10, 32)
		if badUID == nil && badGID == nil {
			return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, nil
		}
	}
	return nil, errors.New("postgres refuses to run as root, and there is no account postgres or nobody to run it as")
}
