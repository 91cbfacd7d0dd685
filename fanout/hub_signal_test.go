package fanout

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

func TestASignalReachesItsClientOnce(t *testing.T) {
	t.Parallel()
	const firstHub, secondHub, firstGateway, secondGateway, deafGateway, nobody = 1, 2, 3, 4, 5, 6
	roleOf := func(id uint32) string { return fmt.Sprint("not UTF-8 \xff", id) }
	received := make(chan wire.Signal, 10)
	owner := func(own uint32) SignalFunc {
		return func(_ context.Context, id uint32, signal wire.Signal) (string, bool) {
			if id != own {
				return "", false
			}
			received <- signal
			return roleOf(id), true
		}
	}
	r := startRouter(t, make(feed).source, Options{})
	hubs := []*testHub{
		startHub(t, r, HubOptions{}),
		startHub(t, r, HubOptions{Signal: owner(firstHub)}),
		startHub(t, r, HubOptions{Signal: owner(secondHub)}),
	}
	forwarders := map[uint32]SignalFunc{firstHub: hubs[1].ForwardSignal("")}
	var u *Uplink
	handlers := map[uint32]SignalFunc{firstGateway: owner(firstGateway), secondGateway: owner(secondGateway), deafGateway: nil}
	for id, handler := range handlers {
		uplink := newUplink(t, UplinkOptions{Signal: handler}, hubs...)
		background(t, func(ctx context.Context) error {
			return uplink.Run(ctx, func(context.Context, []byte) bool { return true })
		})
		for hub := range hubs {
			pgtest.Eventually(t, "the hub is heard", func() bool { return uplink.watched[hub].Load() != nil })
		}
		forwarders[id], u = uplink.ForwardSignal, uplink
	}
	for _, route := range [][2]uint32{
		{firstGateway, secondGateway}, {secondGateway, firstGateway}, {firstGateway, secondHub}, {firstHub, secondGateway},
	} {
		from, to := route[0], route[1]
		for _, sent := range []wire.Signal{wire.SignalNone, wire.SignalCancel, wire.SignalTerminate} {
			role, found := forwarders[from](t.Context(), to, sent)
			if !found || role != roleOf(to) || len(received) != 1 || <-received != sent {
				t.Fatalf("signal %d from %d to %d did not arrive exactly once: role %q, found %t", sent, from, to, role, found)
			}
		}
		for _, unknown := range []uint32{from, deafGateway, nobody} {
			if role, found := forwarders[from](t.Context(), unknown, wire.SignalTerminate); found || role != "" || len(received) != 0 {
				t.Fatalf("%d found %d, as %q", from, unknown, role)
			}
		}
	}
	// 258 must not be cut to a byte, which would make it SignalTerminate.
	_, err := pgheraldv1.NewHubClient(u.watched[1].Load()).Signal(t.Context(), &pgheraldv1.SignalRequest{ProcessId: firstHub, Signal: 258})
	if status.Code(err) != codes.InvalidArgument || len(received) != 0 {
		t.Errorf("an unknown signal: %v", err)
	}
}
