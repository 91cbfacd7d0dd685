package config_test

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/text/encoding/unicode"

	"github.com/pgherald/pgherald/cmd/internal/config"
)

type override struct {
	PoolSize *int    `toml:"pool_size" min:"1"`
	PoolMode *string `toml:"pool_mode" enum:"transaction,session"`
}

type route struct {
	Queue    string `toml:"queue"`
	Priority int    `toml:"priority,omitempty"`
}

type relay struct {
	To     string  `toml:"to" secret:""`
	Routes []route `toml:"route"`
}

type serve struct {
	Upstream  string        `secret:""`
	PoolSize  int           `default:"20" min:"1" reload:""`
	PoolMode  string        `default:"transaction" enum:"transaction,session"`
	Timeout   time.Duration `default:"1h" min:"0"`
	Lag       config.Bytes  `default:"8MiB"`
	Shared    bool
	Admins    []string
	Databases map[string]override `kong:"-" toml:"databases" reload:""`
	Relays    []relay             `kong:"-" toml:"relay"`
}

type grammar struct {
	Config string
	Serve  serve `cmd:""`
	Other  struct {
		Table string
	} `cmd:""`
}

func parse(t testing.TB, document string, args ...string) (serve, *kong.Context, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "p.toml")
	if err := os.WriteFile(path, []byte(document), 0o600); err != nil {
		t.Fatal(err)
	}
	var parsed grammar
	context, err := config.Parse(&parsed, append([]string{"serve", "--config", path}, args...))
	return parsed.Serve, context, err
}

const sample = `# A comment
upstream = """
host=a
port=1"""
pool_size = 5
timeout = "90s"
lag = "64 kB"
shared = true
admins = ["ann", "b,ö"]
table = "another command's key"

[databases."a.b"]
pool_size = 7

[[relay]]
to = "x"
[[relay.route]]
queue = "q"
priority = -1
`

func TestEveryWayOfSavingAFileReadsTheSame(t *testing.T) {
	want := serve{
		Upstream: "host=a\nport=1", PoolSize: 5, PoolMode: "transaction", Timeout: 90 * time.Second, Lag: 64 << 10, Shared: true,
		Admins: []string{"ann", "b,ö"}, Databases: map[string]override{"a.b": {PoolSize: new(7)}}, Relays: []relay{{"x", []route{{"q", -1}}}},
	}
	windows := strings.ReplaceAll(sample, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	if err != nil {
		t.Fatal(err)
	}
	for name, document := range map[string]string{
		"plain": sample, "CRLF": windows, "BOM": "\ufeff" + windows, "UTF-16": utf16, "no last newline": strings.TrimSpace(sample),
	} {
		if got, _, err := parse(t, document); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestFlagsWinOverTheEnvironmentAndBothOverTheFile(t *testing.T) {
	t.Setenv("PGHERALD_POOL_SIZE", "6")
	t.Setenv("PGHERALD_TIMEOUT", "2s")
	got, _, err := parse(t, sample, "--timeout", "3s", "--admins", "cy", "--shared=false")
	if err != nil || got.Lag != 64<<10 || got.PoolSize != 6 || got.Timeout != 3*time.Second || !slices.Equal(got.Admins, []string{"cy"}) || got.Shared {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestTheEnvironmentCanNameTheFile(t *testing.T) {
	t.Setenv("PGHERALD_CONFIG", filepath.Join(t.TempDir(), "missing.toml"))
	if _, err := config.Parse(&grammar{}, []string{"serve"}); err == nil || !strings.Contains(err.Error(), "missing.toml") {
		t.Fatalf("got %v", err)
	}
}

func TestAFaultIsNamedWithItsLine(t *testing.T) {
	for document, want := range map[string]string{
		"\n\npool_sise = 1":                                 `:3: unknown key "pool_sise"; the nearest valid key is "pool_size"`,
		"\ufeff\r\nPool-Size = 1\r\n":                       `:2: unknown key "Pool-Size"; the nearest valid key is "pool_size"`,
		"default_pool_size = 1":                             `is PgBouncer's; write pool_size`,
		"config = 'other.toml'":                             `:1: unknown key "config"`,
		"\n[database.app]\npool_size = 1":                   `:2: unknown key "database"; the nearest valid key is "databases"`,
		"[databases.app]\n\npoolmode = 'session'":           `:3: unknown key "poolmode" in [databases.app]; the nearest valid key there is "pool_mode"`,
		"[databases]\n\napp = { size = 1 }":                 `:3: unknown key "size" in [databases.app]`,
		"[databases]\napp = 'host=db'":                      `:2: databases.app: expected a table, written [databases.app]`,
		"\ndatabases.app.pool_size = 0":                     `:2: databases.app.pool_size: must be at least 1, not 0`,
		"[databases.a]\npool_mode = 'statement'":            `:2: databases.a.pool_mode: "statement" is not one of transaction, session`,
		"pool_mode = 'statement'":                           `:1: pool_mode: "statement" is not one of transaction, session`,
		"pool_size = 'many'":                                `:1: pool_size: "many" is not a whole number`,
		"pool_size =\u00a01":                                `:1: not valid TOML at column 12: unexpected U+00A0`,
		"upstream = “x”":                                    `unexpected U+201C`,
		"pool_size = 2.5":                                   `:1: pool_size: "2.5" is not a whole number`,
		"pool_size = [1]":                                   `:1: pool_size: expected one value, not a list`,
		"timeout = 120":                                     `:1: timeout: "120" is not a duration with a unit`,
		"timeout = '-1s'":                                   `:1: timeout: must be at least 0`,
		"lag = '8 furlongs'":                                `:1: lag: "8 furlongs" is not a size`,
		"lag = '99999999999GiB'":                            `is not a size`,
		"shared = 'maybe'":                                  `:1: shared: "maybe" is not true or false`,
		"upstream = 1.50":                                   `:1: upstream: expected text in quotes`,
		"admins = ['a', true]":                              `:1: admins.2: expected text in quotes`,
		"[relay]\nto = 'x'":                                 `:1: relay: expected a list, not a table; a list of tables is written [[relay]]`,
		"[[relay]]\n[[relay]]\n[[relay.route]]\nqueu = 'q'": `:4: unknown key "queu" in [relay.2.route.1]`,
		"pool_size = 1\npool_size = 2":                      `:2: not valid TOML`,
		"\nupstream = postgres://u:hunter2@h":               `:2: not valid TOML`,
		"a = 1\npool_size = 0":                              `:2: pool_size: must be at least 1`,
	} {
		_, _, err := parse(t, document)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q:\n got %v\nwant %s", document, err, want)
		}
	}
}

func TestAFlagIsHeldToItsMinimum(t *testing.T) {
	if _, _, err := parse(t, "", "--pool-size", "0"); err == nil || err.Error() != "--pool-size: must be at least 1, not 0" {
		t.Fatalf("got %v", err)
	}
}

func TestSettingsListFlagsAndTables(t *testing.T) {
	_, context, err := parse(t, sample, "--timeout", "5m")
	if err != nil {
		t.Fatal(err)
	}
	settings := config.Settings(context)
	for _, want := range []config.Setting{
		{Key: "pool_size", Value: "5", Default: "20", Reloadable: true},
		{Key: "timeout", Value: "5m", Default: "1h"},
		{Key: "lag", Value: "64KiB", Default: "8MiB"},
		{Key: "upstream", Value: "host=a\nport=1", Secret: true},
		{Key: "databases.a.b.pool_size", Value: "7", Reloadable: true},
		{Key: "relay.1.to", Value: "x", Secret: true},
		{Key: "relay.1.route.1.priority", Value: "-1"},
	} {
		if !slices.Contains(settings, want) {
			t.Errorf("%+v is not in %+v", want, settings)
		}
	}
}

func FuzzFile(f *testing.F) {
	f.Add(sample)
	f.Add("relay = [{to = 'x', route = [{queue = 1}]}]\n[databases.'']\n'' = 1")
	f.Fuzz(func(t *testing.T, document string) {
		got, _, err := parse(t, document)
		if err == nil && got.PoolSize < 1 {
			t.Fatalf("accepted pool_size %d", got.PoolSize)
		}
		if err != nil && strings.Contains(err.Error(), "p.toml:0:") {
			t.Fatalf("no line in: %v", err)
		}
	})
}
