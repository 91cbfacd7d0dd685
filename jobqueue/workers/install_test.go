//go:build drivers

package workers

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// installers put a language's package and its scenario program into an empty
// directory, as a user would, and return the command that runs the program.
var installers = map[string]func(in installation) []string{
	"go": func(in installation) []string {
		root, err := filepath.Abs("../..")
		in.ok(err)
		in.copy("scenario/main.go", "main.go")
		in.copy("scenario/features.go", "features.go")
		in.copy("../../go.sum", "go.sum")
		in.copy("../../go.mod", "go.mod") // for the versions, which are then in the module cache
		const module = "github.com/pgherald/pgherald"
		in.run("go", "mod", "edit", "-module=example.com/scenario", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
		in.run("go", "build", "-o", "scenario", ".")
		return []string{filepath.Join(in.dir, "scenario")}
	},
	"node": func(in installation) []string {
		in.copy("node/test/scenario.mjs", "scenario.mjs")
		in.ok(os.WriteFile(filepath.Join(in.dir, "package.json"), []byte("{}"), 0o644))
		in.run("npm", "install", "--prefer-offline", "--no-audit", "--no-fund", in.build("node"), "pg@8.23.1")
		in.run("npm", "ci", "--prefer-offline", "--no-audit", "--no-fund")
		return []string{"node", filepath.Join(in.dir, "scenario.mjs")}
	},
	"python":       func(in installation) []string { return in.python("scenario.py") },
	"async python": func(in installation) []string { return in.python("scenario_async.py") },
}

func (in installation) python(program string) []string {
	python := "/usr/bin/python3" // the one that the system's packages install for
	if exec.Command(python, "-c", "import psycopg").Run() != nil {
		python = "python3"
	}
	in.copy("python/tests/"+program, program)
	in.copy("python/tests/common.py", "common.py")
	in.run(python, "-m", "pip", "install", "--no-index", "--no-deps", "--target", ".", in.build("python"))
	_, err := os.Stat(filepath.Join(in.dir, "pgherald/py.typed"))
	in.ok(err)
	return []string{python, filepath.Join(in.dir, program)}
}

// build makes a language's package as `make dist` does, and returns its path.
func (in installation) build(language string) string {
	script, err := filepath.Abs("../../packaging/workers")
	in.ok(err)
	dist := in.TempDir()
	in.run(script, language, "0.0.0-20260102030405.a1b2c3d", dist)
	built, err := filepath.Glob(dist + "/pgherald-0.0.0*")
	if err != nil || len(built) != 1 {
		in.Fatalf("built %q: %v", built, err)
	}
	return built[0]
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

func (in installation) copy(from, to string) {
	in.Helper()
	content, err := os.ReadFile(from)
	in.ok(err)
	in.ok(os.WriteFile(filepath.Join(in.dir, to), content, 0o644))
}
