package fanout

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

// testHub is a running Hub whose connections a test can cut.
type testHub struct {
	*Hub
	net.Listener
	stop func()

	mu       sync.Mutex
	conns    []net.Conn
	refusing bool
}

func startHub(t testing.TB, r *Router, options HubOptions) *testHub {
	t.Helper()
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	h := &testHub{Hub: NewHub(r, options), Listener: socket}
	h.stop = background(t, func(ctx context.Context) error { return h.Run(ctx, h) })
	return h
}

func (h *testHub) Accept() (net.Conn, error) {
	conn, err := h.Listener.Accept()
	if err == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.conns = append(h.conns, conn); h.refusing {
			_ = conn.Close()
		}
	}
	return conn, err
}

// cut closes every connection, and if refuse also those to come, until the next cut.
func (h *testHub) cut(refuse bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, conn := range h.conns {
		_ = conn.Close()
	}
	h.conns, h.refusing = nil, refuse
}

func (h *testHub) dial(t testing.TB) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(h.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func newUplink(t *testing.T, options UplinkOptions, hubs ...*testHub) *Uplink {
	t.Helper()
	for _, h := range hubs {
		options.Hubs = append(options.Hubs, h.Addr().String())
	}
	u, err := NewUplink(options)
	if err != nil {
		t.Fatal(err)
	}
	return u
}

func startGateway(t *testing.T, options UplinkOptions, hubs ...*testHub) *Router {
	t.Helper()
	return startRouter(t, newUplink(t, options, hubs...).Source(), Options{})
}

func TestAGatewayGetsEachNotificationOnceAndOnlyForItsChannels(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	h := startHub(t, p.Router, HubOptions{})
	gateway := startGateway(t, UplinkOptions{Name: "one"}, h)
	subscribe(t, p.Router, p.database, "hub only")
	first, second := subscribe(t, gateway, p.database, "a", "b"), subscribe(t, gateway, p.database, "a")
	if got := sqlstate(second.listen("c", "\xff")); got != "22021" {
		t.Errorf("a refusal arrives as %s", got)
	}
	first.Unlisten([]string{"b"})
	first.mustListen()
	for i := range 200 {
		p.exec(fmt.Sprintf(`NOTIFY "hub only"; NOTIFY b; NOTIFY c; NOTIFY a, '%d'`, i))
		if first.mustListen(); first.Lag() == 0 {
			t.Fatal("a barrier overtook a notification")
		}
		first.expect(fmt.Sprint("a=", i))
		second.expect(fmt.Sprint("a=", i))
	}
	if all := h.Gateways(); len(all) != 1 || all[0].Name != "one" || all[0].Channels != 1 || all[0].Notifications != 200 || gateway.Stats().Received != 200 {
		t.Errorf("the hub has %+v, the gateway %+v", all, gateway.Stats())
	}
	first.Close()
	second.Close()
	pgtest.Eventually(t, "the session has ended", func() bool { return len(h.Gateways()) == 0 && len(p.Channels()) == 1 })
}

func TestCutStreamsAreResumedWithNothingLostOrRepeated(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	h := startHub(t, p.Router, HubOptions{})
	c := subscribe(t, startGateway(t, UplinkOptions{}, h), p.database, "a")
	var want []string
	for round := range 20 {
		p.exec("SELECT pg_notify('a', i::text) FROM generate_series($1::int, $1::int + 499) i", len(want))
		for range 500 {
			want = append(want, fmt.Sprint("a=", len(want)))
		}
		done, name := make(chan error, 1), fmt.Sprint("new", round)
		c.Listen([]string{name}, func(err error) { done <- err })
		h.cut(false)
		if err := receive(t, done); err != nil {
			t.Fatal(err)
		}
	}
	c.expect(want...)
	if all := h.Gateways(); len(all) != 1 || all[0].Resumes == 0 || all[0].Channels != 21 {
		t.Errorf("the hub has %+v", all)
	}
}

func TestAGatewayBeyondReplayIsToldAndHarmsNoOther(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{MaxSubscriberBytes: 1 << 20})
	small, other := startHub(t, p.Router, HubOptions{ReplayBytes: 100 << 10}), startHub(t, p.Router, HubOptions{})
	away := subscribe(t, startGateway(t, UplinkOptions{}, small), p.database, "a")
	present := subscribe(t, startGateway(t, UplinkOptions{}, other), p.database, "a")
	small.cut(true)
	p.exec("SELECT pg_notify('a', rpad(i::text, 7000)) FROM generate_series(0, 199) i")
	var want []string
	for i := range 200 {
		want = append(want, fmt.Sprintf("a=%-7000d", i))
	}
	present.expect(want...)
	pgtest.Eventually(t, "the session is dropped", func() bool { return len(small.Gateways()) == 0 })
	small.cut(false)
	away.expect(reasonHubLost, reasonRestored)
	p.exec("NOTIFY a")
	away.expect("a=")
	if small.buffered.Load() > batchSize {
		t.Errorf("%d bytes are still booked", small.buffered.Load())
	}
}

func TestAFullReplayBufferDelaysABarrierBehindItsBacklog(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	h := startHub(t, p.Router, HubOptions{ReplayBytes: 1 << 20})
	c := subscribe(t, startGateway(t, UplinkOptions{}, h), p.database, "a")
	c.SetStalled(InTransaction)
	h.cut(true)
	p.exec("SELECT pg_notify('a', rpad(i::text, 7000)) FROM generate_series(1, 600) i")
	subscribe(t, p.Router, p.database).mustListen()
	lag := make(chan int, 1)
	c.Barrier(func(error) { lag <- c.Lag() })
	h.cut(false)
	if got, want := receive(t, lag), 600*len(frameOf(0, "a", strings.Repeat(" ", 7000))); got != want || c.Loss() != nil {
		t.Errorf("%d of %d bytes precede the barrier; loss: %v", got, want, c.Loss())
	}
}

func TestTheHubsOwnGapAndItsEndReachTheGateway(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	first, second := startHub(t, p.Router, HubOptions{}), startHub(t, p.Router, HubOptions{})
	c := subscribe(t, startGateway(t, UplinkOptions{}, first, second), p.database, "a")
	for _, lose := range []func(){p.killListener, func() { first.stop(); second.stop() }} {
		lose()
		pgtest.Eventually(t, "the gap is told", func() bool { return c.Loss() != nil })
		if err := c.listen("b"); err != nil {
			if c.expect(reasonHubLost); sqlstate(err) != "08006" || !strings.Contains(err.Error(), "no hub can be used") {
				t.Errorf("got %v", err)
			}
			return
		}
		p.exec("NOTIFY a")
		c.expect(reasonHubLost, reasonRestored, "a=")
	}
	t.Error("LISTEN succeeded without a hub")
}

func TestTheHubIsGuarded(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	authority, stranger := testcert.NewAuthority(t), testcert.NewAuthority(t)
	plain, mutual := authority.Issue(t).ServerConfig(), authority.Issue(t).ServerConfig()
	mutual.ClientAuth, mutual.ClientCAs = tls.RequireAndVerifyClientCert, authority.Pool
	byToken, byCertificate := startHub(t, p.Router, HubOptions{TLS: plain, Token: "right"}), startHub(t, p.Router, HubOptions{TLS: mutual})
	presenting := func(issuer *testcert.Authority) *tls.Config {
		config := authority.ClientConfig()
		config.Certificates = []tls.Certificate{issuer.Issue(t).TLS}
		return config
	}
	for name, test := range map[string]struct {
		hub     *testHub
		options UplinkOptions
		refusal string
	}{
		"the token":           {byToken, UplinkOptions{TLS: authority.ClientConfig(), Token: "right"}, ""},
		"a wrong token":       {byToken, UplinkOptions{TLS: authority.ClientConfig(), Token: "wrong"}, "token is missing or wrong"},
		"no token":            {byToken, UplinkOptions{TLS: authority.ClientConfig()}, "token is missing or wrong"},
		"no TLS":              {byToken, UplinkOptions{Token: "right"}, "no hub"},
		"an unknown hub":      {byToken, UplinkOptions{TLS: stranger.ClientConfig(), Token: "right"}, "unknown authority"},
		"a certificate":       {byCertificate, UplinkOptions{TLS: presenting(authority)}, ""},
		"a wrong certificate": {byCertificate, UplinkOptions{TLS: presenting(stranger)}, "no hub"},
		"no certificate":      {byCertificate, UplinkOptions{TLS: authority.ClientConfig()}, "no hub"},
	} {
		err := subscribe(t, startGateway(t, test.options, test.hub), p.database).listen("a")
		if (err == nil) != (test.refusal == "") || err != nil && !strings.Contains(err.Error(), test.refusal) {
			t.Errorf("%s: got %v, want %q", name, err, test.refusal)
		}
	}

	for i, options := range []HubOptions{{}, {Token: "t"}, {TLS: plain}, {TLS: plain, Token: "t"}, {TLS: mutual}} {
		if err := NewHub(p.Router, options).CheckAddr(&net.TCPAddr{IP: net.IPv6unspecified}); (err == nil) != (i >= 3) {
			t.Errorf("options %d on every interface: %v", i, err)
		}
	}
}

func TestOnlyHealthNeedsNoToken(t *testing.T) {
	t.Parallel()
	conn := startHub(t, startRouter(t, make(feed).source, Options{}), HubOptions{Token: "t"}).dial(t)
	for _, service := range []string{"", "pgherald.v1.Notifications"} {
		check, err := healthv1.NewHealthClient(conn).Check(t.Context(), &healthv1.HealthCheckRequest{Service: service})
		if check.GetStatus() != healthv1.HealthCheckResponse_SERVING {
			t.Errorf("health of %q: %v, %v", service, check, err)
		}
	}
	_, subscribeErr := openSubscribe(t, conn, "db", "a")
	_, cancelErr := pgheraldv1.NewHubClient(conn).Cancel(t.Context(), &pgheraldv1.CancelRequest{Key: []byte("12345678")})
	_, reflectErr := listServices(t, conn)
	for i, err := range []error{subscribeErr, cancelErr, reflectErr} {
		if status.Code(err) != codes.Unauthenticated {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestHealthWithoutTheTokenTellsAndReadsNothing(t *testing.T) {
	t.Parallel()
	cluster := func(context.Context) (string, error) {
		t.Error("Postgres was asked")
		return "identity", nil
	}
	conn := startHub(t, startRouter(t, make(feed).source, Options{}), HubOptions{Token: "t", Cluster: cluster}).dial(t)
	ctx := metadata.AppendToOutgoingContext(t.Context(), clusterHeader, "?")
	// The answer comes although no request is ever sent.
	check, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, healthv1.Health_Check_FullMethodName)
	if err != nil {
		t.Fatal(err)
	}
	var response healthv1.HealthCheckResponse
	err = check.RecvMsg(&response)
	header, _ := check.Header()
	if err != nil || response.GetStatus() != healthv1.HealthCheckResponse_SERVING || len(header.Get(clusterHeader)) > 0 {
		t.Errorf("%v, %v, %v", &response, header, err)
	}
	watch, err := healthv1.NewHealthClient(conn).Watch(ctx, &healthv1.HealthCheckRequest{})
	if err == nil {
		_, err = watch.Recv()
	}
	if status.Code(err) != codes.Unauthenticated {
		t.Errorf("Watch: %v", err)
	}
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer t")
	_, err = healthv1.NewHealthClient(conn).Check(ctx, &healthv1.HealthCheckRequest{Service: "absent"})
	if status.Code(err) != codes.NotFound {
		t.Errorf("Check with the token: %v", err)
	}
}

func listServices(t *testing.T, conn *grpc.ClientConn) (string, error) {
	stream, err := reflectionv1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	if err != nil {
		return "", err
	}
	_ = stream.Send(&reflectionv1.ServerReflectionRequest{MessageRequest: &reflectionv1.ServerReflectionRequest_ListServices{}})
	response, err := stream.Recv()
	return response.String(), err
}

func openSubscribe(t *testing.T, conn *grpc.ClientConn, database string, channels ...string) (pgheraldv1.Notifications_SubscribeClient, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	t.Cleanup(cancel)
	stream, err := pgheraldv1.NewNotificationsClient(conn).Subscribe(ctx, &pgheraldv1.SubscribeRequest{Database: database, Channels: channels})
	if err != nil {
		return nil, err
	}
	first, err := stream.Recv()
	if err == nil && first.GetSubscribed() == nil {
		t.Fatalf("the stream begins with %v", first)
	}
	return stream, err
}

func TestSubscribe(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{MaxSubscriberBytes: 100 << 10})
	conn := startHub(t, p.Router, HubOptions{}).dial(t)
	if services, err := listServices(t, conn); !strings.Contains(services, "pgherald.v1.Notifications") {
		t.Errorf("reflection lists %s, %v", services, err)
	}
	for _, bad := range []struct {
		want    codes.Code
		request []string
	}{
		{codes.InvalidArgument, []string{p.database}}, {codes.InvalidArgument, []string{p.database, ""}},
		{codes.InvalidArgument, []string{"", "a"}}, {codes.InvalidArgument, []string{"postgres\x00user", "a"}},
		{codes.NotFound, []string{"missing", "a"}},
	} {
		if _, err := openSubscribe(t, conn, bad.request[0], bad.request[1:]...); status.Code(err) != bad.want {
			t.Errorf("%q: got %v, want %v", bad.request, err, bad.want)
		}
	}

	for name, lose := range map[string]func(){
		reasonListenerLost: p.killListener,
		reasonOverflow:     func() { p.exec("SELECT pg_notify('b', rpad(i::text, 7000)) FROM generate_series(1, 200) i") },
	} {
		stream, err := openSubscribe(t, conn, p.database, "É", "b")
		if err != nil {
			t.Fatal(err)
		}
		p.exec(`NOTIFY other; NOTIFY "É", 'ü'`)
		event, err := stream.Recv()
		if got := event.GetNotification(); got.GetChannel() != "É" || got.GetText() != "ü" || got.GetProcessId() != p.admin.PgConn().PID() {
			t.Fatalf("got %v, %v", event, err)
		}
		lose()
		pgtest.Eventually(t, "the channels are released, unread", func() bool { return len(p.Channels()) == 0 })
		for err == nil {
			_, err = stream.Recv()
		}
		if status.Code(err) != codes.DataLoss || !strings.Contains(err.Error(), name) {
			t.Errorf("the stream ends with %v, want %s", err, name)
		}
	}
}

func TestACancelKeyReachesItsOwnerOnce(t *testing.T) {
	t.Parallel()
	cancelled := make(chan string, 10)
	owner := func(name string) func(context.Context, []byte) bool {
		return func(_ context.Context, key []byte) bool {
			if string(key) == name {
				cancelled <- name
			}
			return string(key) == name
		}
	}
	r := startRouter(t, make(feed).source, Options{})
	hubs := []*testHub{startHub(t, r, HubOptions{Cancel: owner("hub one")}), startHub(t, r, HubOptions{Cancel: owner("hub two")})}
	forwarders := map[string]func(context.Context, []byte) bool{"hub one": hubs[0].ForwardCancel}
	for _, name := range []string{"gateway one", "gateway two"} {
		u := newUplink(t, UplinkOptions{}, hubs...)
		background(t, func(ctx context.Context) error { return u.Run(ctx, owner(name)) })
		pgtest.Eventually(t, "both hubs are heard", func() bool { return u.watched[0].Load() != nil && u.watched[1].Load() != nil })
		forwarders[name] = u.ForwardCancel
	}
	for _, route := range [][2]string{
		{"gateway one", "gateway two"}, {"gateway two", "gateway one"}, {"gateway one", "hub two"}, {"hub one", "gateway two"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		if !forwarders[route[0]](ctx, []byte(route[1])) || len(cancelled) != 1 || <-cancelled != route[1] {
			t.Errorf("from %s to %s: not exactly one cancel", route[0], route[1])
		}
		if forwarders[route[0]](ctx, []byte("nobody's")) || len(cancelled) != 0 {
			t.Errorf("%s found an owner for an unknown key", route[0])
		}
		cancel()
	}
}
