package main

import (
	"testing"
)

func TestAKeyOfPgBouncersGetsItsTranslation(t *testing.T) {
	for content, want := range map[string]string{
		"default_pool_size = 5":                 "write pool_size",
		"max_client_conn = 5":                   "write max_clients",
		"listen_port = 6432":                    `write listen = ["HOST:PORT"]`,
		"auth_type = 'md5'":                     "write auth =",
		"server_tls_sslmode = 'require'":        "put sslmode in upstream",
		"server_reset_query = ''":               "remove it",
		"[users.a]\npool_mode = 'session'":      "[roles.NAME]",
		"[databases.a]\nhost = 'b'":             "upstream names",
		"[databases.a]\nmax_client_conn = 1":    "write max_clients, above the first table",
		"[pgbouncer]\nauth_file = /etc/users\n": "pgherald convert",
		"pool_sise = 5":                         `the nearest valid key is "pool_size"`,
	} {
		if _, err := parse([]string{"serve", "--upstream=", "--config", configFile(t, content)}); err == nil {
			t.Errorf("%s was taken", content)
		} else {
			wantText(t, err.Error(), want)
		}
	}
}
