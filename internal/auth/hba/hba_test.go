package hba

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// load reads rules beside a file of names.
func load(t *testing.T, rules string) (Rules, error) {
	t.Helper()
	dir := t.TempDir()
	for name, content := range map[string]string{"hba.conf": rules, "admins": "root, \"a \"\"b\"\"\" # who\r\nops\r\n", "circle": "@circle"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return Load(filepath.Join(dir, "hba.conf"))
}

func TestTheFirstMatchingLineDecides(t *testing.T) {
	const text = `local all @admins trust
host replication all 10.0.0.0/8 md5
host all all 10.1.2.3/16 reject
hostssl app,shop all fe80::/10 cert
host all all ::1 ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff password
`
	app, address := []string{"app"}, netip.MustParseAddr
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		rules, err := load(t, saved)
		if err != nil {
			t.Fatal(err)
		}
		for want, clients := range [][]Client{
			0: {
				{User: "alice", Databases: app}, {User: "root"}, {User: "root", Databases: app, Address: address("127.0.0.1")},
				{Address: address("10.2.0.1"), Databases: []string{"replication"}}, {Address: address("fe80::1"), Databases: app},
			},
			1: {{User: "root", Databases: app}, {User: `a "b"`, Databases: app}, {User: "ops", Databases: app}},
			2: {{Address: address("10.1.0.1")}},
			3: {{Address: address("10.1.0.1"), Databases: app}, {Address: address("::ffff:10.1.255.1"), Databases: app, TLS: true}},
			4: {{Address: address("fe80::1%eth0"), Databases: []string{"shop"}, TLS: true}},
			5: {{Address: address("::1"), Databases: app}},
		} {
			for _, client := range clients {
				if rule := rules.Match(client); rule == nil && want != 0 || rule != nil && rule.Line != want {
					t.Errorf("%+v matched %+v, want line %d", client, rule, want)
				}
			}
		}
	}
}

func TestWhatIsNotUnderstoodIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		"host all all all ldap ldapserver=a":     "write password, and put ldap into",
		"host all all all peer":                  "type local",
		"local all all ident":                    `"ident"`,
		"hostgssenc all all all trust":           `"hostgssenc"`,
		"host all":                               "ends before the database",
		"host all all all":                       "ends before the method",
		"host all all 10.0.0.1 md5":              "10.0.0.1/32",
		"host all all 10.0.0.0 255.0.255.0 md5":  "mask",
		"host all all db.invalid md5":            "host names",
		"host all +staff all reject":             "+staff",
		"host /^a all all reject":                "regular expressions",
		"host ALL all all reject":                "ambiguous",
		"host all all all cert":                  "hostssl",
		"hostssl all all all cert map=hunter2":   `"map"`,
		`host "app all all reject`:               "not closed",
		"host “app” all all reject":              "U+201C",
		"host all bob,\u00a0eve all reject":      "U+00A0",
		"host all @absent all reject":            "absent",
		"host all @circle all reject":            "nested",
		"host all all 10.0.0.0/8,::1/128 reject": "not a list",
	} {
		_, err := load(t, "# rules\n"+line)
		if err == nil || !strings.Contains(err.Error(), "hba.conf:2: ") || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
	if _, err := load(t, "# nothing\n"); err == nil {
		t.Error("a file without rules was taken")
	}
}
