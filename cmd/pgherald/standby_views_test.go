package main

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// fallBack reads on the standby, leaves it a commit behind, and reads on the primary.
func fallBack(t *testing.T, p *cmdtest.Process, primary, standby *localpg.Server) {
	reader := pgtest.Connect(t, p.DSN("fresh"))
	awaitServer(t, reader, standby)
	pauseReplay(t, standby)
	pgtest.Exec(t, primary.DSN("postgres"), "INSERT INTO t VALUES (1)")
	awaitServer(t, reader, primary)
}

func metricValue(t *testing.T, p *cmdtest.Process, series string) float64 {
	t.Helper()
	found := regexp.MustCompile(regexp.QuoteMeta(series) + ` (\S+)`).FindStringSubmatch(wantMetrics(t, p, series))
	value, err := strconv.ParseFloat(found[1], 64)
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func awaitInOverview(t *testing.T, p *cmdtest.Process, text string) {
	t.Helper()
	pgtest.Eventually(t, "the overview has "+text, func() bool {
		_, overview := httpGet(t, p, "/api/overview")
		return strings.Contains(overview, text)
	})
}

func TestRolesLagAndFallbacksAreShown(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	p := serveReaders(t, []*localpg.Server{primary, standby}, "--http-listen", anyLoopbackPort)
	console := pgtest.Connect(t, p.DSN("pgherald"))
	wantRow(t, console, "SHOW HOSTS", "host="+standby.Addr()+" role=standby lag_ms=0 backends=0 passed_over=<nil>")

	fallBack(t, p, primary, standby)
	onStandby := metricValue(t, p, `pgherald_standby_reads_total{database="postgres",server="standby"}`)
	onPrimary := metricValue(t, p, `pgherald_standby_reads_total{database="postgres",server="primary"}`)
	if onStandby == 0 || onPrimary == 0 {
		t.Errorf("%v reads on the standby, and %v on the primary", onStandby, onPrimary)
	}
	share := onPrimary / (onStandby + onPrimary)
	wantRow(t, console, "SHOW SERVERS", fmt.Sprintf("port=%d role=standby fallback_percent=%v", standby.Port, math.Round(100*share)))
	wantRow(t, console, "SHOW SERVERS", fmt.Sprintf("port=%d role=primary lag_ms=0", primary.Port))
	wantRow(t, console, "SHOW HOSTS", "host="+standby.Addr()+" role=standby backends=1")
	wantMetrics(t, p, `pgherald_server_role{host="`+standby.Addr()+`",role="standby"} 1`)
	awaitInOverview(t, p, fmt.Sprintf(`"fallback_share":%v`, share))
	awaitInOverview(t, p, "The standby "+standby.Addr()+" is ")
	lagSeries := `pgherald_server_lag_seconds{host="` + standby.Addr() + `"}`
	if lag := metricValue(t, p, lagSeries); lag < 1 {
		t.Errorf("a standby that needs attention lags by %v s", lag)
	}

	standby.Stop()
	wantRow(t, console, "SHOW HOSTS", "host="+standby.Addr()+" role=unknown lag_ms=<nil>")
	awaitInOverview(t, p, "The host "+standby.Addr()+" is passed over: ")
	if metrics := wantMetrics(t, p, `pgherald_server_role{host="`+standby.Addr()+`",role="unknown"} 1`); strings.Contains(metrics, lagSeries) {
		t.Error("an unknown lag has a sample")
	}
}

func TestStandbysAreShownOnlyWhereSomeDatabaseReadsFromThem(t *testing.T) {
	t.Parallel()
	awaitInOverview(t, serveShared(t, "--http-listen", anyLoopbackPort), `"standbys":null`)
	alone := serveShared(t, "--http-listen", anyLoopbackPort, "--config", configFile(t, readingDatabases))
	awaitInOverview(t, alone, "upstream names no standby")
}
