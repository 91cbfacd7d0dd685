package fanout

import (
	"net"
	"runtime"
	"unicode/utf8"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/published"
)

// gRPC keeps what it is given until the peer has read it, even after the call has ended. A copy of a large
// payload for each slow call would be outside every bound, so the transport borrows the shared one instead.

// The numbers of the fields in notifications.proto.
const (
	notificationField protowire.Number = 2
	textField         protowire.Number = 2
	binaryField       protowire.Number = 3
)

// lentResponse is a SubscribeResponse whose payload is not copied.
type lentResponse struct {
	rest    *pgheraldv1.Notification
	payload []byte
	release func()
}

// sendLent sends a notification with the payload of message.
func sendLent(stream grpc.ServerStream, rest *pgheraldv1.Notification, message published.Message) error {
	caller, _ := peer.FromContext(stream.Context())
	conn := caller.AuthInfo.(connInfo).conn
	release := message.Hold(func() { _ = conn.Close() }) // Nothing less makes the transport let go.
	err := stream.SendMsg(lentResponse{rest, message.Payload, release})
	if err != nil {
		release()
	}
	return err
}

// Get and Put make it a mem.BufferPool, by which the transport says that it is done.
func (lentResponse) Get(int) *[]byte { return nil }
func (r lentResponse) Put(*[]byte)   { r.release() }

type lendingCodec struct{ encoding.CodecV2 }

func newLendingCodec() lendingCodec { return lendingCodec{encoding.GetCodecV2(protocodec.Name)} }

func (c lendingCodec) Marshal(message any) (mem.BufferSlice, error) {
	response, isLent := message.(lentResponse)
	if !isLent {
		return c.CodecV2.Marshal(message)
	}
	fields, err := proto.Marshal(response.rest)
	if err != nil {
		return nil, err
	}
	payloadField := binaryField
	if utf8.Valid(response.payload) {
		payloadField = textField
	}
	fields = protowire.AppendTag(fields, payloadField, protowire.BytesType)
	fields = protowire.AppendVarint(fields, uint64(len(response.payload)))
	head := protowire.AppendTag(nil, notificationField, protowire.BytesType)
	head = protowire.AppendVarint(head, uint64(len(fields)+len(response.payload)))

	payload := new(response.payload)
	runtime.AddCleanup(payload, func(release func()) { release() }, response.release) // A connection that breaks puts nothing back.
	return mem.BufferSlice{mem.SliceBuffer(append(head, fields...)), mem.NewBuffer(payload, response)}, nil
}

// connCredentials tell each call its connection.
type connCredentials struct {
	credentials.TransportCredentials
}

type connInfo struct {
	credentials.AuthInfo
	conn net.Conn
}

func (c connCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ServerHandshake(raw)
	return conn, connInfo{info, raw}, err
}
