package fanout

import (
	"context"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/notification"
)

const maxSubscribeChannels = 10000

type notificationsService struct {
	pgheraldv1.UnimplementedNotificationsServer
	*Hub
}

func (h notificationsService) Subscribe(request *pgheraldv1.SubscribeRequest, stream pgheraldv1.Notifications_SubscribeServer) error {
	if err := checkSubscribe(request); err != nil {
		return err
	}
	if len(request.GetAfter()) > 0 {
		return h.subscribeFrom(request, stream)
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	// The handler, not the sender, watches for a loss: the sender may be stuck on a full stream.
	woken, more, listening := make(chan struct{}, 1), make(chan struct{}, 1), make(chan error, 1)
	s := h.router.Subscribe(request.GetDatabase(), func() { signal(woken) })
	defer s.Close()
	s.Listen(request.GetChannels(), func(err error) { listening <- err })
	for {
		select {
		case err := <-listening:
			if err != nil {
				return refusalStatus(err)
			}
			h.helpers.Go(func() { end(sendNotifications(ctx, stream, s, more)) })
		case <-woken:
			if loss := s.Loss(); loss != nil {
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

func sendNotifications(ctx context.Context, stream pgheraldv1.Notifications_SubscribeServer, s *Subscriber, more <-chan struct{}) error {
	subscribed := &pgheraldv1.SubscribeResponse_Subscribed{Subscribed: &pgheraldv1.Subscribed{}}
	if err := stream.Send(&pgheraldv1.SubscribeResponse{Event: subscribed}); err != nil {
		return err
	}
	for {
		frames, loss := s.Read(nil, batchSize)
		s.SetStalled(SocketFull) // Send may block.
		for frame := range notification.Frames(frames) {
			event := &pgheraldv1.SubscribeResponse_Notification{Notification: toNotification(frame)}
			if err := stream.Send(&pgheraldv1.SubscribeResponse{Event: event}); err != nil {
				return err
			}
		}
		s.SetStalled(Flowing)
		if loss != nil {
			return lossStatus(loss)
		}
		if len(frames) == 0 {
			select {
			case <-more:
			case <-ctx.Done():
				return nil
			}
		}
	}
}

func toNotification(frame []byte) *pgheraldv1.Notification {
	fields, _ := notification.Parse(frame)
	return withPayload(&pgheraldv1.Notification{Channel: string(fields.Channel), ProcessId: fields.Sender}, string(fields.Payload))
}

func withPayload(message *pgheraldv1.Notification, payload string) *pgheraldv1.Notification {
	if utf8.ValidString(payload) {
		message.Payload = &pgheraldv1.Notification_Text{Text: payload}
	} else {
		message.Payload = &pgheraldv1.Notification_Binary{Binary: []byte(payload)}
	}
	return message
}

func checkSubscribe(request *pgheraldv1.SubscribeRequest) error {
	if count := len(request.GetChannels()); count == 0 || count > maxSubscribeChannels {
		return status.Errorf(codes.InvalidArgument, "give between 1 and %d channels, not %d", maxSubscribeChannels, count)
	}
	for _, name := range request.GetChannels() {
		if err := notification.CheckChannel(name); err != nil {
			return refusalStatus(err)
		}
	}
	return checkDatabase(request.GetDatabase())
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
