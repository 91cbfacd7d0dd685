//go:build drivers

package workers

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// installers put a language's package and its scenario program into an empty
// directory, as a user would, and return the command that runs the program.
var installers = map[string]func(in installation) []string{
	"go": func(in installation) []string {
		root, err := filepath.Abs("../..")
		in.ok(err)
		in.copy("scenario/main.go", "main.go")
		in.copy("../../go.sum", "go.sum")
		in.copy("../../go.mod", "go.mod") // for the versions, which are then in the module cache
		const module = "github.com/pgherald/pgherald"
		in.run("go", "mod", "edit", "-module=example.com/scenario", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
		in.run("go", "build", "-o", "scenario", ".")
		return []string{filepath.Join(in.dir, "scenario")}
	},
	"node": func(in installation) []string {
		in.copy("node", "source")
		in.copy("node/test/scenario.mjs", "app/scenario.mjs")
		in.ok(os.WriteFile(filepath.Join(in.dir, "app/package.json"), []byte("{}"), 0o644))
		in.run("npm", "install", "--prefix", "app", "--prefer-offline", "--no-audit", "--no-fund", "--install-links", filepath.Join(in.dir, "source"), "pg@8.23.1")
		in.ok(os.RemoveAll(filepath.Join(in.dir, "source")))
		return []string{"node", filepath.Join(in.dir, "app/scenario.mjs")}
	},
	"python": func(in installation) []string {
		python := "/usr/bin/python3" // the one that the system's packages install for
		if exec.Command(python, "-c", "import psycopg").Run() != nil {
			python = "python3"
		}
		in.copy("python", "source")
		in.copy("python/tests/scenario.py", "app/scenario.py")
		in.run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--target", "app", "./source")
		in.ok(os.RemoveAll(filepath.Join(in.dir, "source")))
		_, err := os.Stat(filepath.Join(in.dir, "app/pgherald/py.typed"))
		in.ok(err)
		return []string{python, filepath.Join(in.dir, "app/scenario.py")}
	},
}

type installation struct {
	*testing.T
	dir string
}

func (in installation) ok(err error) {
	in.Helper()
	if err != nil {
		in.Fatal(err)
	}
}

func (in installation) run(command ...string) {
	in.Helper()
	cmd := exec.CommandContext(in.Context(), command[0], command[1:]...)
	cmd.Dir = in.dir
	if output, err := cmd.CombinedOutput(); err != nil {
		in.ok(fmt.Errorf("%s: %w\n%s", command, err, output))
	}
}

// copy leaves out what a fresh checkout lacks.
func (in installation) copy(from, to string) {
	in.Helper()
	in.ok(filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() {
			if slices.Contains([]string{"node_modules", "dist", "build"}, entry.Name()) {
				return fs.SkipDir
			}
			return nil
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		target := filepath.Join(in.dir, to, strings.TrimPrefix(path, from))
		if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
			return err
		}
		return os.WriteFile(target, content, 0o644)
	}))
}
