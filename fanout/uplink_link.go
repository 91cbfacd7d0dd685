package fanout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/listener"
	"github.com/pgherald/pgherald/wire"
)

const (
	// resumeWindow is how long after it last heard the hub a gateway tries to resume.
	resumeWindow   = 8 * time.Second
	resumeInterval = 50 * time.Millisecond
	// acknowledgeAfter bytes a gateway acknowledges without waiting for its next round.
	acknowledgeAfter = 32 << 10
	// farewellPatience is how long Close waits for the hub to end the session.
	farewellPatience = 250 * time.Millisecond
)

// hubLink is a session on one hub. It hides the streams that break and are
// resumed, so to the listener it fails only when notifications may be lost.
type hubLink struct {
	uplink   *Uplink
	hub      int
	database string
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	closing  atomic.Bool
	consumed atomic.Uint64                    // the last sequence given to the sink
	round    atomic.Pointer[pgheraldv1.Round] // the one that is unanswered
	rounds   uint64                           // Send's only

	// These belong to Receive.
	session        string
	unacknowledged int

	sending sync.Mutex // held to send on stream, or to replace it
	stream  *hubStream // replaced by Receive only
}

type hubStream struct {
	pgheraldv1.Hub_AttachClient
	conn *grpc.ClientConn
	dog  *watchdog
}

func (s *hubStream) close() {
	s.dog.stop()
	_ = s.conn.Close() // It fails only if it is closed already.
}

func newHubLink(u *Uplink, hub int, database string) *hubLink {
	ctx, cancel := context.WithCancel(u.withHeaders(context.Background()))
	return &hubLink{uplink: u, hub: hub, database: database, ctx: ctx, cancel: cancel}
}

// open starts a stream, which resumes the session if there is one. Only the opening heeds ctx.
func (l *hubLink) open(ctx context.Context) error {
	conn, err := l.uplink.connect(l.hub)
	if err != nil {
		return err
	}
	streamCtx, dog := newWatchdog(l.ctx)
	stream := &hubStream{conn: conn, dog: dog}
	defer context.AfterFunc(ctx, func() { dog.cancel(errHubSilent) })()
	if err := l.greet(streamCtx, stream); err != nil {
		stream.close()
		return dog.explain(err)
	}
	dog.disarm()

	l.sending.Lock()
	l.stream = stream
	l.sending.Unlock()
	if l.closing.Load() {
		stream.close() // Close may have seen the one before.
	}
	return nil
}

func (l *hubLink) greet(ctx context.Context, stream *hubStream) (err error) {
	if l.session == "" {
		ctx = l.uplink.options.Cluster.ask(ctx)
	}
	if stream.Hub_AttachClient, err = pgheraldv1.NewHubClient(stream.conn).Attach(ctx); err != nil {
		return err
	}
	err = stream.Send(&pgheraldv1.AttachRequest{
		Open:         &pgheraldv1.Open{Database: []byte(l.database), Gateway: l.uplink.options.Name, Session: l.session},
		Acknowledged: l.consumed.Load(),
	})
	if err != nil && !errors.Is(err, io.EOF) { // Recv has the reason for an EOF.
		return err
	}
	welcome, err := stream.Recv()
	if err != nil {
		return err
	}
	if welcome.GetSession() == "" || l.session != "" && welcome.GetSession() != l.session {
		return status.Error(codes.Aborted, "the hub did not confirm the session")
	}
	if err := l.uplink.checkCluster(ctx, stream); err != nil {
		return err
	}
	l.session = welcome.GetSession()
	return nil
}

func (l *hubLink) Send(listen, unlisten []string) error {
	l.rounds++
	round := &pgheraldv1.Round{Number: l.rounds, Listen: toBytes(listen), Unlisten: toBytes(unlisten)}
	l.round.Store(round)
	l.send(round)
	return nil
}

// send leaves a failure to Receive, which sees it too, resumes, and repeats the round.
func (l *hubLink) send(round *pgheraldv1.Round) {
	l.sending.Lock()
	defer l.sending.Unlock()
	if !l.closing.Load() {
		_ = l.stream.Send(&pgheraldv1.AttachRequest{Acknowledged: l.consumed.Load(), Round: round})
	}
}

func (l *hubLink) Receive(sink listener.Sink) (refusal, err error) {
	for err == nil {
		sink.Flush()
		var response *pgheraldv1.AttachResponse
		if response, err = l.next(); err == nil {
			err = l.consume(response, sink)
		}
		if reply := response.GetReply(); err == nil && reply != nil {
			refusal = fromRefusal(reply.GetRefusal())
			if state := reply.GetRefusal().GetSqlstate(); !strings.HasPrefix(state, "08") && !strings.HasPrefix(state, "57") {
				return refusal, nil
			}
			err = refusal // This hub has no source; the next may have.
		}
	}
	if !l.closing.Load() {
		l.uplink.passOver(l.hub)
	}
	return nil, hubError{fmt.Errorf("hub %s: %w", l.uplink.options.Hubs[l.hub], err)}
}

// next returns a response from this stream or a resumed one. The watchdog runs
// only in here, so a sink that blocks is not taken for a silent hub.
func (l *hubLink) next() (*pgheraldv1.AttachResponse, error) {
	deadline := time.Now().Add(resumeWindow)
	for resumed := false; ; resumed = true {
		l.stream.dog.arm()
		if resumed {
			l.send(l.round.Load())
		} else if l.unacknowledged >= acknowledgeAfter {
			l.unacknowledged = 0
			l.send(nil)
		}
		response, err := l.stream.Recv()
		l.stream.dog.disarm()
		if err == nil {
			return response, nil
		}
		err = l.stream.dog.explain(err)
		l.stream.close()
		if err = l.resume(err, deadline); err != nil {
			return nil, errors.New(status.Convert(err).Message())
		}
	}
}

func (l *hubLink) resume(cause error, deadline time.Time) error {
	ctx, cancel := context.WithDeadline(l.ctx, deadline)
	defer cancel()
	for err := cause; ctx.Err() == nil && !l.closing.Load(); {
		if code := status.Code(err); code == codes.Aborted || code == codes.Unauthenticated {
			return err
		}
		select {
		case <-time.After(resumeInterval):
		case <-ctx.Done():
			return cause
		}
		if err = l.open(ctx); err == nil {
			l.uplink.options.Log.Info("stream from the hub resumed", "hub", l.uplink.options.Hubs[l.hub],
				"database", l.database, "cause", status.Convert(cause).Message())
			return nil
		}
	}
	return cause
}

// consume checks a response and gives its notifications to sink.
func (l *hubLink) consume(response *pgheraldv1.AttachResponse, sink listener.Sink) error {
	frames, reply := response.GetNotifications(), response.GetReply()
	if response.GetSequence() == 0 && len(frames) == 0 && reply == nil {
		return nil
	}
	if due := l.consumed.Load() + 1; response.GetSequence() != due {
		return fmt.Errorf("batch %d came in the place of %d", response.GetSequence(), due)
	}
	if reply != nil {
		if round := l.round.Swap(nil); round == nil || round.GetNumber() != reply.GetRound() {
			return fmt.Errorf("a reply came for round %d, which is not under way", reply.GetRound())
		}
	}
	for frame := range notification.Frames(frames) {
		if _, ok := notification.Parse(frame); !ok {
			return errors.New("a notification is malformed")
		}
		sink.Notification(frame)
	}
	l.consumed.Add(1)
	l.unacknowledged += len(frames) + batchOverhead
	return nil
}

// Close tells the hub if it can, so that the channels are released at once.
func (l *hubLink) Close() {
	l.closing.Store(true)
	impatient := time.AfterFunc(farewellPatience, l.cancel)
	defer impatient.Stop()
	l.sending.Lock()
	stream := l.stream
	if stream != nil {
		_ = stream.CloseSend() // It never fails.
	}
	l.sending.Unlock()
	if stream != nil {
		<-stream.dog.ctx.Done() // Receive closes the stream when the hub has ended it.
		stream.close()
	}
	l.cancel()
}

func fromRefusal(refusal *pgheraldv1.Refusal) error {
	if refusal == nil {
		return nil
	}
	// A zero byte would end a field of the ErrorResponse that a client is sent.
	text := func(field []byte) string { return strings.ReplaceAll(string(field), "\x00", "") }
	err := wire.Errorf(text([]byte(refusal.GetSqlstate())), "%s", text(refusal.GetMessage()))
	err.Detail, err.Hint = text(refusal.GetDetail()), text(refusal.GetHint())
	return err
}

func toBytes(names []string) [][]byte {
	list := make([][]byte, len(names))
	for i, name := range names {
		list[i] = []byte(name)
	}
	return list
}
