package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// libpqOnly are the keywords of libpq that pgx would send to Postgres as
// settings, each with the environment variable that stands in for it.
var libpqOnly = map[string]string{
	"fallback_application_name": "",
	"gssdelegation":             "PGGSSDELEGATION",
	"gssencmode":                "PGGSSENCMODE",
	"gsslib":                    "PGGSSLIB",
	"hostaddr":                  "PGHOSTADDR",
	"keepalives":                "",
	"keepalives_count":          "",
	"keepalives_idle":           "",
	"keepalives_interval":       "",
	"load_balance_hosts":        "PGLOADBALANCEHOSTS",
	"oauth_client_id":           "",
	"oauth_client_secret":       "",
	"oauth_issuer":              "",
	"oauth_scope":               "",
	"replication":               "",
	"requirepeer":               "PGREQUIREPEER",
	"requiressl":                "PGREQUIRESSL",
	"scram_client_key":          "",
	"scram_server_key":          "",
	"ssl_max_protocol_version":  "PGSSLMAXPROTOCOLVERSION",
	"ssl_min_protocol_version":  "PGSSLMINPROTOCOLVERSION",
	"sslcompression":            "PGSSLCOMPRESSION",
	"sslcrl":                    "PGSSLCRL",
	"sslcrldir":                 "PGSSLCRLDIR",
	"sslkeylogfile":             "",
	"tcp_user_timeout":          "",
}

// unsupported are the keywords that are refused, unless their value asks for what happens anyway.
var unsupported = map[string]struct {
	harmless []string
	reason   string
}{
	"gssdelegation":       {[]string{"0"}, "pgherald does not speak GSSAPI"},
	"gssencmode":          {[]string{"disable", "prefer"}, "pgherald does not speak GSSAPI; encrypt with sslmode=verify-full"},
	"gsslib":              {nil, "pgherald does not speak GSSAPI"},
	"load_balance_hosts":  {[]string{"disable"}, "all connections go to one host, so that all clients hear the same notifications"},
	"oauth_client_id":     {nil, "pgherald does not speak OAuth"},
	"oauth_client_secret": {nil, "pgherald does not speak OAuth"},
	"oauth_issuer":        {nil, "pgherald does not speak OAuth"},
	"oauth_scope":         {nil, "pgherald does not speak OAuth"},
	"replication":         {[]string{"0", "false", "no", "off"}, "a relay opens its replication connection by itself"},
	"requirepeer":         {nil, "the account behind a Unix socket is not checked; put the socket in a directory that only Postgres can write"},
	"scram_client_key":    {nil, "give the service role's password"},
	"scram_server_key":    {nil, "give the service role's password"},
	"sslcompression":      {[]string{"0", "1"}, "expected 0 or 1"}, // Postgres never compresses, whatever a client offers
	"sslkeylogfile":       {nil, "TLS keys are never written out"},
}

// keywords are the values that were given for libpqOnly. An empty one counts as absent.
type keywords map[string]string

// parseDSN reads dsn and the environment as libpq would. Each of libpq's
// keywords is honoured or refused by name; any other is a setting for Postgres.
func parseDSN(dsn string) (*pgx.ConnConfig, error) {
	config, given, err := splitKeywords(dsn)
	if err != nil {
		return nil, err
	}
	onSocket := func(route *pgconn.FallbackConfig) bool { return strings.HasPrefix(route.Host, "/") }
	if given["hostaddr"] != "" && slices.ContainsFunc(routesOf(&config.Config), onSocket) {
		// No host was named, and pgx prepares no TLS for the socket that it took instead.
		if config, given, err = splitKeywords(withHost(dsn, given["hostaddr"])); err != nil {
			return nil, err
		}
	}
	if name := given["fallback_application_name"]; name != "" && config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = name
	}
	if config.RuntimeParams["client_encoding"] == "auto" { // libpq would take it from the locale
		config.RuntimeParams["client_encoding"] = "UTF8"
	}
	if config.MinProtocolVersion != "3.0" {
		return nil, errors.New("min_protocol_version is not supported: backends speak protocol 3.0")
	}
	return config, cmp.Or(given.refuseUnsupported(), given.setAddresses(&config.Config), given.setTCP(&config.Config), given.setTLS(&config.Config))
}

func splitKeywords(dsn string) (*pgx.ConnConfig, keywords, error) {
	config, err := pgx.ParseConfig(dsn)
	if err != nil {
		return nil, nil, errors.New(withoutDSN(err))
	}
	given := keywords{}
	for keyword, variable := range libpqOnly {
		value, inDSN := config.RuntimeParams[keyword]
		if !inDSN && variable != "" {
			value = os.Getenv(variable)
		}
		given[keyword] = value
		delete(config.RuntimeParams, keyword)
	}
	return config, given, nil
}

// withHost relies on the last mention of a keyword being the one that counts.
func withHost(dsn, host string) string {
	switch {
	case !strings.HasPrefix(dsn, "postgres://") && !strings.HasPrefix(dsn, "postgresql://"):
		return dsn + " host='" + host + "'"
	case strings.Contains(dsn, "?"):
		return dsn + "&host=" + host
	}
	return dsn + "?host=" + host
}

// name includes the variable if the value may have come from there.
func (k keywords) name(keyword string) string {
	if variable := libpqOnly[keyword]; variable != "" && os.Getenv(variable) == k[keyword] {
		return keyword + " (" + variable + ")"
	}
	return keyword
}

func (k keywords) refuseUnsupported() error {
	for _, keyword := range slices.Sorted(maps.Keys(unsupported)) {
		if rule := unsupported[keyword]; k[keyword] != "" && !slices.Contains(rule.harmless, k[keyword]) {
			return fmt.Errorf("%s is not supported with this value: %s", k.name(keyword), rule.reason)
		}
	}
	return nil
}

// setAddresses leaves the hosts' names where pgx has already used them: in the TLS settings and for the password file.
func (k keywords) setAddresses(config *pgconn.Config) error {
	if k["hostaddr"] == "" {
		return nil
	}
	addresses, routes := strings.Split(k["hostaddr"], ","), routesOf(config)
	routesPerHost := 1
	if len(routes) > 1 && (routes[0].TLSConfig == nil) != (routes[1].TLSConfig == nil) {
		routesPerHost = 2
	}
	if len(routes) != routesPerHost*len(addresses) {
		return fmt.Errorf("%s has %d addresses for %d hosts", k.name("hostaddr"), len(addresses), len(routes)/routesPerHost)
	}
	for i, route := range routes {
		route.Host = addresses[i/routesPerHost]
		if _, err := netip.ParseAddr(route.Host); err != nil {
			return fmt.Errorf("%s: %q is not an IP address", k.name("hostaddr"), route.Host)
		}
	}
	config.Host = routes[0].Host
	return nil
}

func (k keywords) setTCP(config *pgconn.Config) error {
	numbers := map[string]int{}
	for _, keyword := range []string{"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"} {
		if k[keyword] == "" {
			continue
		}
		number, err := strconv.ParseInt(strings.TrimSpace(k[keyword]), 10, 32)
		if err != nil || number < 0 {
			return fmt.Errorf("%s: %q is not a whole number of 0 or more", keyword, k[keyword])
		}
		numbers[keyword] = int(number)
	}
	if len(numbers) == 0 {
		return nil
	}
	keepAlive := net.KeepAliveConfig{
		Enable:   k["keepalives"] == "" || numbers["keepalives"] != 0,
		Idle:     time.Duration(numbers["keepalives_idle"]) * time.Second,
		Interval: time.Duration(numbers["keepalives_interval"]) * time.Second,
		Count:    numbers["keepalives_count"],
	}
	dial := config.DialFunc
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if socket, isTCP := conn.(*net.TCPConn); isTCP {
			if err := errors.Join(socket.SetKeepAliveConfig(keepAlive), setUserTimeout(socket, numbers["tcp_user_timeout"])); err != nil {
				_ = conn.Close()
				return nil, fmt.Errorf("apply the keepalives and tcp_user_timeout: %w", err)
			}
		}
		return conn, err
	}
	return nil
}

var tlsVersions = map[string]uint16{"": 0, "tlsv1": tls.VersionTLS10, "tlsv1.1": tls.VersionTLS11, "tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13}

func (k keywords) setTLS(config *pgconn.Config) error {
	var versions [2]uint16
	for i, keyword := range []string{"ssl_min_protocol_version", "ssl_max_protocol_version"} {
		var known bool
		if versions[i], known = tlsVersions[strings.ToLower(k[keyword])]; !known {
			return fmt.Errorf("%s: %q is not one of TLSv1, TLSv1.1, TLSv1.2, TLSv1.3", k.name(keyword), k[keyword])
		}
	}
	oldest, newest := cmp.Or(versions[0], tls.VersionTLS12), versions[1]
	if newest != 0 && newest < oldest {
		return errors.New("ssl_max_protocol_version is below ssl_min_protocol_version, which by default is TLSv1.2")
	}
	for _, route := range routesOf(config) {
		if route.TLSConfig == nil {
			if k["requiressl"] != "" && k["requiressl"] != "0" && !strings.HasPrefix(route.Host, "/") {
				return fmt.Errorf("%s is not supported: write sslmode=require", k.name("requiressl"))
			}
			continue
		}
		route.TLSConfig.MinVersion, route.TLSConfig.MaxVersion = oldest, newest
		if err := checkRevocations(route.TLSConfig, k["sslcrl"], k["sslcrldir"]); err != nil {
			return err
		}
	}
	return nil
}
