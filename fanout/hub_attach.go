package fanout

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
)

type hubService struct {
	pgheraldv1.UnimplementedHubServer
	*Hub
}

// attachment is one stream of a session.
type attachment struct {
	more chan struct{} // signals that there may be something to send
	end  context.CancelCauseFunc
}

func (h hubService) Attach(stream pgheraldv1.Hub_AttachServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	s, err := h.sessionFor(ctx, first.GetOpen())
	if err != nil {
		return err
	}
	a := &attachment{more: make(chan struct{}, 1), end: end}
	var addr string
	if caller, ok := peer.FromContext(ctx); ok {
		addr = caller.Addr.String()
	}
	if err := s.attach(a, addr, first); err != nil {
		return err
	}
	defer s.detach(a)

	h.helpers.Go(func() { end(sendSession(ctx, stream, s, a, first.GetAcknowledged())) })
	h.helpers.Go(func() { end(receiveSession(stream, s)) })
	<-ctx.Done()
	return context.Cause(ctx)
}

func (h *Hub) sessionFor(ctx context.Context, open *pgheraldv1.Open) (*session, error) {
	c, err := h.clusterOf(ctx)
	if err != nil {
		return nil, err
	}
	if open.GetSession() == "" {
		if err := checkDatabase(string(open.GetDatabase())); err != nil {
			return nil, err
		}
		return h.newSession(c, string(open.GetDatabase()), open.GetGateway())
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.sessions[open.GetSession()]
	if s == nil || s.cluster != c || s.database != string(open.GetDatabase()) {
		return nil, status.Error(codes.Aborted, "the hub no longer has this session: it restarted, or the gateway was away too long or fell too far behind")
	}
	return s, nil
}

func sendSession(ctx context.Context, stream pgheraldv1.Hub_AttachServer, s *session, a *attachment, sent uint64) error {
	heartbeat := time.NewTicker(heartbeatInterval)
	defer heartbeat.Stop()
	for next := (&pgheraldv1.AttachResponse{Session: s.id}); ; {
		if next != nil {
			if err := stream.Send(next); err != nil {
				return err
			}
		}
		if next = s.after(sent); next != nil {
			sent = next.GetSequence()
			continue
		}
		select {
		case <-a.more:
		case <-heartbeat.C:
			next = &pgheraldv1.AttachResponse{}
		case <-ctx.Done():
			return nil
		}
	}
}

func receiveSession(stream pgheraldv1.Hub_AttachServer, s *session) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			s.close(errGatewayLeft)
		}
		if err != nil {
			return err
		}
		s.handle(request)
	}
}
