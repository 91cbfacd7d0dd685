package outbox

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/pgherald/pgherald/internal/testkit/natstest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func wantMessages(t *testing.T, messages []jetstream.Msg, want ...string) {
	t.Helper()
	var got []string
	for _, m := range messages {
		got = append(got, strings.Join([]string{m.Subject(), m.Headers().Get(jetstream.MsgIDHeader), m.Headers().Get(headerAggregate), string(m.Data())}, "|"))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("messages:\n got %q\nwant %q", got, want)
	}
}

func TestRowsBecomeMessagesOrAreSetAside(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		broker := natstest.Start(t, "max_payload: 4096")
		if _, err := broker.Connect().CreateStream(t.Context(), jetstream.StreamConfig{Name: "MINE", Subjects: []string{"shop.>"}, MaxMsgSize: 1024}); err != nil {
			t.Fatal(err)
		}
		f := newFixture(t, mode, "CREATE TABLE outbox (id text, aggregate_id text, event_type text, payload bytea)")
		f.config.To, f.config.NATSSubject, f.config.NATSIDPrefix = broker.URL, "shop.events", "shop-"
		r := f.start()
		f.exec(`INSERT INTO outbox VALUES ('1', 'a', 'order.placed', '\x00ff'), (NULL, 'a', 't', ''), (E'x\ny', 'a', 't', ''), ('spaced', 'a', 'a b', ''),
			('wild', 'a', 'a.>', ''), ('broken', E'a\r\n', 't', ''), ('1', 'a', 'order.placed', 'other'), ('large', 'a', 't', repeat('x', 2000)::bytea),
			('huge', 'a', 't', repeat('x', 5000)::bytea), ('2', 'a', 'order.paid', NULL)`)
		r.awaitRelayed(2)
		wantMessages(t, broker.Messages("MINE"), "shop.events.order.placed|shop-1|a|\x00\xff", "shop.events.order.paid|shop-2|a|")
		f.want("SELECT concat(event_id, ': ', left(reason, 22)) FROM pgherald.relay_set_aside ORDER BY id",
			": the id cannot be a mes", "x\ny: the id cannot be a mes", "spaced: the event type cannot ", "wild: the event type cannot ",
			"broken: the aggregate cannot b", "1: message 1 of stream MI", "large: the stream refuses the", "huge: the message exceeds th")
	})
}

func TestABrokerThatIsDownIsWaitedFor(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		broker := natstest.Start(t)
		broker.Stop()
		f := newFixture(t, mode, plainTable)
		f.config.To = broker.URL
		r := f.start()
		for sent := range int64(2) {
			before := r.Stats().Retries
			f.insert("e")
			r.awaitStats("it waits", func(s Stats) bool { return s.State == stateWaiting && s.Retries > before && s.Lag > 0 })
			const progress = "SELECT concat(lsn, ' ', (SELECT count(*) FROM pgherald._relay_pending)) FROM pgherald.relays"
			held := f.column(progress)
			f.exec("CREATE TABLE filler (); DROP TABLE filler")
			r.awaitStats("it has tried again", func(s Stats) bool { return s.Retries > before+3 })
			f.want(progress, held...)
			broker.Restart()
			r.awaitRelayed(sent + 1)
			r.awaitState(stateRelaying)
			broker.Stop()
		}
		broker.Restart()
		wantMessages(t, broker.Messages("pgherald_outbox"), "outbox.e|1|a|", "outbox.e|2|a|")
	})
}

// Were both in flight, the second would be stored while the first is refused.
func TestARefusedMessageHoldsBackItsAggregateAndRepeatsAreDropped(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	js := broker.Connect()
	stream := jetstream.StreamConfig{Name: "SOME", Subjects: []string{"outbox.>"}, MaxBytes: 1000, Discard: jetstream.DiscardNew}
	if _, err := js.CreateStream(t.Context(), stream); err != nil {
		t.Fatal(err)
	}
	large := strings.Repeat("2", 1000)
	f := newFixture(t, modeWAL, plainTable)
	f.config.To = broker.URL
	r := f.start()
	f.exec("INSERT INTO outbox VALUES (1, 'b', 'known', '1'), (2, 'a', 'large', $1), (3, 'a', 'known', '3')", large)
	r.awaitStats("it has tried repeatedly", func(s Stats) bool { return s.Retries > 1 && strings.Contains(s.Error, "outbox.large") })
	stream.MaxBytes = -1
	if _, err := js.UpdateStream(t.Context(), stream); err != nil {
		t.Fatal(err)
	}
	r.awaitRelayed(3)
	wantMessages(t, broker.Messages("SOME"), "outbox.known|1|b|1", "outbox.large|2|a|"+large, "outbox.known|3|a|3")
	f.want("SELECT count(*) FROM pgherald.relay_set_aside", "0")
}

func TestARowThatNoStreamCoversIsSetAside(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	js := broker.Connect()
	for name, subject := range map[string]string{"SOME": "outbox.known", "MORE": "outbox.order.*"} {
		if _, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: name, Subjects: []string{subject}}); err != nil {
			t.Fatal(err)
		}
	}
	f := newFixture(t, modePoll, plainTable)
	f.config.To = broker.URL
	r := f.start()
	f.insert("unknown", "known", "order.paid", "order.paid.late", "known")
	r.awaitRelayed(3)
	wantMessages(t, broker.Messages("SOME"), "outbox.known|2|a|", "outbox.known|5|a|")
	wantMessages(t, broker.Messages("MORE"), "outbox.order.paid|3|a|")
	f.want("SELECT reason FROM pgherald.relay_set_aside ORDER BY id",
		"no stream covers the subject outbox.unknown", "no stream covers the subject outbox.order.paid.late")
}

func TestTheBrokersLoginAndCertificateAreChecked(t *testing.T) {
	t.Parallel()
	authority := testcert.NewAuthority(t)
	certificate := authority.Issue(t)
	broker := natstest.Start(t, `authorization { user: "relay", password: "right-one", timeout: 60 }`,
		fmt.Sprintf("tls { cert_file: %q, key_file: %q, timeout: 60 }", certificate.CertFile, certificate.KeyFile))
	url := func(password string) string {
		return fmt.Sprintf("tls://relay:%s@%s", password, strings.TrimPrefix(broker.URL, "nats://"))
	}
	f := newFixture(t, modeWAL, plainTable)
	f.config.To = url("right-one")
	f.launch().wantFailure("certificate", "--nats-ca-file")
	f.config.NATSCAFile = filepath.Join(t.TempDir(), "missing.pem")
	f.launch().wantFailure("missing.pem")
	f.config.To, f.config.NATSCAFile = url("wrong-one"), authority.CertFile
	refused := f.launch()
	if refused.wantFailure("uthorization"); strings.Contains(refused.err.Error(), "wrong-one") {
		t.Fatalf("the password is in %q", refused.err)
	}
	f.want("SELECT count(*) FROM "+ourSlot, "0")

	f.config.To = url("right-one")
	r := f.start()
	f.insert("e")
	r.awaitRelayed(1)
	wantMessages(t, broker.Messages("pgherald_outbox", nats.UserInfo("relay", "right-one"), nats.RootCAs(authority.CertFile)), "outbox.e|1|a|")
	if shown := fmt.Sprint(r.logged(), r.Stats()); strings.Contains(shown, "right-one") {
		t.Fatalf("the password is in %s", shown)
	}
}
