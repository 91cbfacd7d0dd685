package fanout

import (
	"context"
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/published"
)

const maxSubscribeChannels = 10000

type notificationsService struct {
	pgheraldv1.UnimplementedNotificationsServer
	*Hub
}

func (h notificationsService) Subscribe(request *pgheraldv1.SubscribeRequest, stream pgheraldv1.Notifications_SubscribeServer) error {
	start, err := startOf(request)
	if err != nil {
		return err
	}
	sink := callSink{stream}
	woken, more := make(chan struct{}, 1), make(chan struct{}, 1)
	wanted := subscription{database: request.GetDatabase(), channels: request.GetChannels(), start: start, sink: sink, plain: sink.plain}
	if caller, known := peer.FromContext(stream.Context()); known {
		wanted.peer = Peer{Kind: "grpc", Addr: caller.Addr.String()}
	}
	f := h.router.follow(wanted, func() { signal(woken) })
	defer f.close()

	// The work may be stuck on a full stream, which only the handler's return frees.
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	h.helpers.Go(func() { end(subscribeStatus(pumpCall(ctx, f, request.GetChannels(), more))) })
	for {
		select {
		case <-woken:
			if loss := f.subscriber.Loss(); loss != nil && f.feed == nil {
				return lossStatus(loss)
			}
			signal(more)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-h.stopping:
			return errHubStopping
		}
	}
}

func pumpCall(ctx context.Context, f *follower, channels []string, more <-chan struct{}) error {
	if err := f.open(ctx, channels); err != nil {
		return err
	}
	for {
		if err := f.pump(ctx); err != nil {
			return err
		}
		select {
		case <-more:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// startOf checks a request, and finds the channels that carry published messages.
func startOf(request *pgheraldv1.SubscribeRequest) (start published.Start, err error) {
	if count := len(request.GetChannels()); count == 0 || count > maxSubscribeChannels {
		return start, status.Errorf(codes.InvalidArgument, "give between 1 and %d channels, not %d", maxSubscribeChannels, count)
	}
	if start.Cursor, err = published.ParseCursor(request.GetCursor()); err != nil {
		return start, status.Error(codes.InvalidArgument, err.Error())
	}
	names := slices.Sorted(slices.Values(request.GetChannels()))
	start.Positions = map[string]int64{}
	for name, position := range request.GetAfter() {
		if _, listed := slices.BinarySearch(names, name); !listed {
			return start, status.Errorf(codes.InvalidArgument, "after has a position for %.80q, which is not in channels", name)
		}
		if position < published.Oldest {
			return start, status.Errorf(codes.InvalidArgument, "the position for %q must be -2 or more, not %d", name, position)
		}
		start.Positions[name] = position
	}
	if request.GetCursor() != "" {
		named := slices.DeleteFunc(names, func(name string) bool { return !start.Cursor.Names(name) })
		if len(named) == 0 {
			return start, status.Error(codes.InvalidArgument, "the cursor names none of the channels")
		}
		for _, name := range named {
			start.Positions[name] = published.Latest // The cursor takes precedence.
		}
	}
	return start, checkDatabase(request.GetDatabase())
}

// callSink writes to a call of Subscribe.
type callSink struct {
	stream pgheraldv1.Notifications_SubscribeServer
}

func (s callSink) Ready(cursor []byte, last map[string]int64) error {
	event := &pgheraldv1.SubscribeResponse_Subscribed{Subscribed: &pgheraldv1.Subscribed{LastPositions: last, Cursor: string(cursor)}}
	return s.stream.Send(&pgheraldv1.SubscribeResponse{Event: event})
}

func (s callSink) Message(m published.Message) error {
	message := &pgheraldv1.Notification{Channel: m.Channel, Position: m.Position, Cursor: string(m.Cursor)}
	if len(m.Payload) > published.SmallPayload {
		return sendLent(s.stream, message, m)
	}
	return s.send(message, m.Payload)
}

func (callSink) Flush() error { return nil }

func (s callSink) plain(channel string, sender uint32, payload []byte) error {
	return s.send(&pgheraldv1.Notification{Channel: channel, ProcessId: sender}, payload)
}

func (s callSink) send(message *pgheraldv1.Notification, payload []byte) error {
	if utf8.Valid(payload) {
		message.Payload = &pgheraldv1.Notification_Text{Text: string(payload)}
	} else {
		message.Payload = &pgheraldv1.Notification_Binary{Binary: payload}
	}
	return s.stream.Send(&pgheraldv1.SubscribeResponse{Event: &pgheraldv1.SubscribeResponse_Notification{Notification: message}})
}

func subscribeStatus(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if errors.Is(err, published.ErrPruned) || errors.Is(err, published.ErrAhead) {
		return status.Error(codes.OutOfRange, err.Error())
	}
	if lacksSchema(err) {
		return status.Errorf(codes.FailedPrecondition, "%s: %s", needsSchema, toRefusal(err).GetMessage())
	}
	return refusalStatus(err)
}

func checkDatabase(name string) error {
	if name == "" || len(name) > 63 || strings.IndexByte(name, 0) >= 0 {
		return status.Error(codes.InvalidArgument, "give a database name of 1 to 63 bytes, none of them zero")
	}
	return nil
}

func refusalStatus(err error) error {
	refusal, code := toRefusal(err), codes.Unavailable
	switch sqlstate := refusal.GetSqlstate(); {
	case sqlstate == "3D000":
		code = codes.NotFound
	case sqlstate == "42501":
		code = codes.PermissionDenied
	case sqlstate == "25006":
		code = codes.FailedPrecondition
	case strings.HasPrefix(sqlstate, "22"):
		code = codes.InvalidArgument
	}
	return status.Errorf(code, "%s (SQLSTATE %s)", refusal.GetMessage(), refusal.GetSqlstate())
}

func lossStatus(loss *Loss) error {
	err := loss.Err()
	return status.Errorf(codes.DataLoss, "%s. %s", err.Message, err.Detail)
}
