package web

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue/outbox"
)

func TestWithoutAPasswordOnlyLoopbackIsServed(t *testing.T) {
	site := &Site{Password: func() string { return "" }, TrustsLoopback: func() bool { return true }}
	for _, c := range []struct {
		peer, host string
		want       int
	}{
		{"127.0.0.1:9", "localhost:80", http.StatusNotFound},
		{"[::1]:9", "[::1]", http.StatusNotFound},
		{"192.0.2.1:9", "localhost", http.StatusForbidden},
		{"127.0.0.1:9", "localhost.example.test", http.StatusForbidden},
	} {
		request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		request.RemoteAddr, request.Host = c.peer, c.host
		if site.guard(http.NotFoundHandler()).ServeHTTP(response, request); response.Code != c.want {
			t.Errorf("%+v: got %d", c, response.Code)
		}
	}
}

func TestLabelSetsAreBoundedAndNothingIsLeftOut(t *testing.T) {
	var limit labelLimit
	scrape := func(from, to int) samples {
		values := samples{}
		for i := from; i < to; i++ {
			database, user := limit.labels("d\xff"+strconv.Itoa(i), "u")
			values.add(poolSize, 1, database, user)
			values.add(poolMaxWait, 1, database, user)
		}
		limit.endScrape()
		return values
	}
	of := func(m *metric, database, user string) series { return series{m, [3]string{database, user}, 2} }
	for range 2 {
		values := scrape(0, 1000)
		if len(values) != 2*(maxLabelSets+1) || values[of(poolSize, `d\xff0`, "u")] != 1 ||
			values[of(poolSize, overflowLabel, overflowLabel)] != 1000-maxLabelSets || values[of(poolMaxWait, overflowLabel, overflowLabel)] != 1 {
			t.Fatalf("got %d series", len(values))
		}
	}
	scrape(0, 0)
	if values := scrape(2000, 2001); values[of(poolSize, `d\xff2000`, "u")] != 1 {
		t.Fatal("names that have gone still take up the limit")
	}
}

func TestEveryMetricIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/operations.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range allMetrics {
		if name := regexp.MustCompile(`"pgherald_(\w+)"`).FindStringSubmatch(m.description.String())[1]; !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("%s is not in docs/operations.md", name)
		}
	}
}

func TestHistoryKeepsTheLastQuarterOfAnHour(t *testing.T) {
	var h history
	began := time.Now()
	for age := time.Duration(0); age <= time.Hour; age += sampleInterval {
		h.add(sample{Time: began.Add(age)})
	}
	if kept := h.all(); kept[0].Time.Sub(began) != 45*time.Minute || len(kept) != 181 {
		t.Errorf("kept %d samples, from %v", len(kept), kept[0].Time.Sub(began))
	}
}

func TestTransactionsKeepCountingWhenAPoolExpires(t *testing.T) {
	var total runningTotal
	for i, step := range []struct {
		databases []report.Database
		want      uint64
	}{
		{[]report.Database{{Name: "a", Transactions: 1000}, {Name: "b", Transactions: 10}}, 1010},
		{[]report.Database{{Name: "b", Transactions: 20}}, 1020},
		{[]report.Database{{Name: "a", Transactions: 5}, {Name: "b", Transactions: 3}}, 1028},
	} {
		if got := total.advance(step.databases); got != step.want {
			t.Errorf("step %d: got %d, want %d", i, got, step.want)
		}
	}
}

func TestWhatNeedsAttention(t *testing.T) {
	kinds := func(scale int) (found []string) {
		// At scale 0 each figure is just short of mattering.
		of := func(limit time.Duration) time.Duration { return limit - 1 + time.Duration(scale) }
		var a attention
		a.checkQueues([]scheduler.Stats{{OldestTransaction: of(oldTransaction), Queues: []scheduler.QueueStats{
			{Failed: int64(scale), Blocked: int64(scale), OldestReady: of(oldReadyJob)}, {Paused: true, Pending: int64(scale)},
		}}})
		a.checkPool(report.Pool{ClientsWaiting: 1, MaxWait: of(longWait)}, true)
		a.checkLosses([]fanout.RecentLoss{{Time: time.Now().Add(time.Duration(scale)*time.Minute - historySpan - time.Second)}})
		a.checkLag(fanout.Stats{MaxSubscriberBytes: 400, MaxTotalBytes: 4000}, []fanout.ListenerStats{{Lag: 99 + scale}})
		a.checkLag(fanout.Stats{MaxSubscriberBytes: 400, MaxTotalBytes: 4000, QueuedBytes: 999 + scale}, []fanout.ListenerStats{{Lag: 1}})
		a.checkClients([]report.Client{{IdleInTransaction: true, InState: of(longIdle), Pinned: []string{"session mode", "lock"}[scale]}})
		a.checkRelay(outbox.Stats{Lag: of(longRelayLag), SetAside: int64(scale)})
		for _, c := range a {
			found = append(found, c.Kind)
		}
		return found
	}
	const want = "old_transaction failed_jobs blocked_jobs slow_queue paused_queue waiting_clients losses lag lag " +
		"idle_in_transaction pinned_clients relay set_aside"
	if quiet, busy := kinds(0), strings.Join(kinds(1), " "); quiet != nil || busy != want {
		t.Errorf("below the limits: %v; at them: %s", quiet, busy)
	}
}

func TestManyConcernsOfOneKindHideNoOther(t *testing.T) {
	var all attention
	for i := range 2 * maxRows {
		all.checkQueue(scheduler.QueueStats{Failed: 1}, "q"+strconv.Itoa(i))
	}
	all.checkClients([]report.Client{{IdleInTransaction: true, InState: longIdle}})
	all.checkPool(report.Pool{ClientsWaiting: 1, MaxWait: longWait}, true)
	var kinds []string
	for _, c := range all.mostUrgent(maxRows) {
		kinds = append(kinds, c.Kind)
	}
	want := strings.Repeat("failed_jobs ", maxRows-2) + "waiting_clients idle_in_transaction"
	if got := strings.Join(kinds, " "); got != want {
		t.Fatalf("got %s", got)
	}
}

func TestTheLagOfARelayThatCannotReadIsUnknown(t *testing.T) {
	for _, c := range []struct {
		stats      outbox.Stats
		postgresUp bool
		want       string
	}{
		{outbox.Stats{}, true, "0"},
		{outbox.Stats{}, false, "null"},
		{outbox.Stats{Error: "the slot is gone"}, true, "null"},
		{outbox.Stats{Error: "the broker is away", Lag: 7}, true, "7"},
	} {
		encoded, err := json.Marshal(relay{c.stats, knownLag(c.stats, c.postgresUp)})
		if err != nil || !strings.HasSuffix(string(encoded), `"lag_ns":`+c.want+"}") {
			t.Errorf("%+v: got %s, %v", c, encoded, err)
		}
	}
}
