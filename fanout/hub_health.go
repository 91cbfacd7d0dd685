package fanout

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

const healthInterval = 250 * time.Millisecond

// serveHealth registers the health service after all others, and keeps its verdict current until ctx ends.
func (h *Hub) serveHealth(ctx context.Context, server *grpc.Server) *health.Server {
	checks := health.NewServer()
	services := server.GetServiceInfo()
	update := func() {
		verdict := healthv1.HealthCheckResponse_SERVING
		if h.options.Healthy != nil && !h.options.Healthy() {
			verdict = healthv1.HealthCheckResponse_NOT_SERVING
		}
		checks.SetServingStatus("", verdict)
		for name := range services {
			checks.SetServingStatus(name, verdict)
		}
	}
	update()
	h.helpers.Go(func() {
		for {
			select {
			case <-time.After(healthInterval):
				update()
			case <-ctx.Done():
				return
			case <-h.stopping:
				return
			}
		}
	})

	// gRPC reads a unary call's request before the handler runs, up to a size that all methods share.
	// As a stream, which is the same on the wire, Check can answer a caller without the token unread.
	check := func(_ any, stream grpc.ServerStream) error {
		request := &healthv1.HealthCheckRequest{}
		if h.streamHasToken(stream) {
			if err := stream.RecvMsg(request); err != nil {
				return err
			}
		}
		response, err := checks.Check(stream.Context(), request)
		if err != nil {
			return err
		}
		return stream.SendMsg(response)
	}
	service := healthv1.Health_ServiceDesc
	service.Methods = slices.DeleteFunc(slices.Clone(service.Methods), func(m grpc.MethodDesc) bool { return m.MethodName == "Check" })
	service.Streams = append(slices.Clone(service.Streams), grpc.StreamDesc{StreamName: "Check", Handler: check, ServerStreams: true})
	server.RegisterService(&service, checks)
	return checks
}

func (h *Hub) streamHasToken(stream grpc.ServerStream) bool {
	return h.hasToken(metadata.ValueFromIncomingContext(stream.Context(), "authorization"))
}
