package fanout

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/wire"
)

const (
	// sessionLinger outlasts a gateway's resumeWindow.
	sessionLinger      = 10 * time.Second
	maxSessionChannels = 1 << 20
	maxNameSize        = 255
	batchSize          = 64 << 10
	// batchOverhead is the memory of a buffered response beside its notifications.
	batchOverhead = 128
	// A session may always fill this share of its buffer, however much the others hold.
	reservedShare = 64
)

var errGatewayLeft = errors.New("the gateway closed the session")

var batchBuffers = sync.Pool{New: func() any { return new([]byte) }}

// session is one gateway's subscription to one database. To the Router it is one
// more subscriber, whose socket is the replay buffer: while that is full it is
// not read, and it overflows like any other.
type session struct {
	hub                *Hub
	cluster            *hubCluster
	id, database, name string
	began              time.Time

	mu            sync.Mutex // taken before the Router's locks
	subscriber    *Subscriber
	stream        *attachment // nil between streams
	streams       int
	addr          string
	expiry        *time.Timer
	closed        bool
	replay        []*pgheraldv1.AttachResponse // what follows acknowledged
	acknowledged  uint64
	buffered      int
	notifications uint64
	round         uint64            // the last that was seen
	answering     bool              // its reply is not in the buffer yet
	reply         *pgheraldv1.Reply // its reply, once known
	beforeReply   int               // queued bytes that precede reply
}

func (h *Hub) newSession(cluster *hubCluster, database, name string) (*session, error) {
	if len(name) > maxNameSize {
		return nil, status.Errorf(codes.InvalidArgument, "a gateway's name may have at most %d bytes", maxNameSize)
	}
	s := &session{hub: h, cluster: cluster, id: rand.Text(), database: database, name: name, began: time.Now()}
	s.mu.Lock()
	defer s.mu.Unlock()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.sessions) >= maxStreams {
		return nil, status.Errorf(codes.ResourceExhausted, "the hub already has %d sessions", maxStreams)
	}
	s.subscriber = cluster.Router.Subscribe(database, s.wake)
	s.subscriber.SetPeer(Peer{Kind: "gateway", Name: name})
	h.sessions[s.id] = s
	return s, nil
}

// attach replaces the session's stream, which may be half open.
func (s *session) attach(a *attachment, addr string, first *pgheraldv1.AttachRequest) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return status.Error(codes.Aborted, "the session has ended")
	}
	if first.GetAcknowledged() < s.acknowledged {
		// A resume that was given up, and has been overtaken by a later one.
		return status.Error(codes.Aborted, "the session cannot be resumed so far back")
	}
	if s.stream != nil {
		s.stream.end(status.Error(codes.Unavailable, "another stream has taken the session over"))
	}
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.stream, s.addr = a, addr
	s.streams++
	s.cluster.Router.log.Info("gateway attached", "gateway", s.name, "addr", addr, "database", s.database, "resumed", s.streams > 1)
	s.apply(first)
	return nil
}

func (s *session) detach(a *attachment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stream != a || s.closed {
		return
	}
	s.stream = nil
	streams := s.streams
	s.expiry = time.AfterFunc(sessionLinger, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.streams == streams {
			s.end(fmt.Errorf("the gateway did not resume within %v", sessionLinger))
		}
	})
}

func (s *session) handle(request *pgheraldv1.AttachRequest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.apply(request)
	}
}

func (s *session) apply(request *pgheraldv1.AttachRequest) {
	if request.GetAcknowledged() > s.acknowledged+uint64(len(s.replay)) {
		s.end(errors.New("the gateway acknowledged what it was never sent"))
		return
	}
	s.forget(request.GetAcknowledged())
	switch round := request.GetRound(); {
	case round.GetNumber() <= s.round:
	case s.answering:
		s.end(errors.New("the gateway began a round before the last was answered"))
	default:
		s.begin(round)
	}
	s.fill()
}

func (s *session) begin(round *pgheraldv1.Round) {
	s.round, s.answering = round.GetNumber(), true
	done := func(err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err == nil {
			s.subscriber.Unlisten(toStrings(round.GetUnlisten()))
		}
		s.reply = &pgheraldv1.Reply{Round: round.GetNumber(), Refusal: toRefusal(err)}
		s.beforeReply = s.subscriber.Lag()
		s.fill()
	}
	if s.subscriber.channelCount()+len(round.GetListen()) > maxSessionChannels {
		s.subscriber.Barrier(func(error) {
			done(wire.Errorf("54000", "a gateway may listen on at most %d channels of a database", maxSessionChannels))
		})
		return
	}
	s.subscriber.Listen(toStrings(round.GetListen()), done)
}

func (s *session) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fill()
}

// fill moves what the buffer has room for out of the Router's queue.
func (s *session) fill() {
	for !s.closed {
		if loss := s.subscriber.Loss(); loss != nil {
			s.end(loss.atHub())
			return
		}
		if !s.hasRoom() {
			s.subscriber.SetStalled(SocketFull)
			return
		}
		next := s.nextBatch()
		if next == nil {
			return
		}
		next.Sequence = s.acknowledged + uint64(len(s.replay)) + 1
		s.replay = append(s.replay, next)
		s.account(len(next.GetNotifications()) + batchOverhead)
		if s.stream != nil {
			signal(s.stream.more)
		}
	}
}

func (s *session) hasRoom() bool {
	limit := s.hub.options.ReplayBytes
	return s.buffered <= limit/reservedShare || s.buffered < limit && s.hub.buffered.Load() < 4*int64(limit)
}

// nextBatch returns nil if there is nothing to send.
func (s *session) nextBatch() *pgheraldv1.AttachResponse {
	limit := batchSize
	if s.reply != nil {
		limit = min(limit, s.beforeReply)
	}
	var frames []byte
	if limit > 0 {
		scratch, _ := batchBuffers.Get().(*[]byte)
		defer batchBuffers.Put(scratch)
		var loss *Loss
		if *scratch, loss = s.subscriber.Read((*scratch)[:0], limit); loss != nil {
			s.end(loss.atHub())
			return nil
		}
		frames = bytes.Clone(*scratch)
		for range notification.Frames(frames) {
			s.notifications++
		}
	}
	var reply *pgheraldv1.Reply
	if s.beforeReply -= len(frames); s.reply != nil && s.beforeReply == 0 {
		reply, s.reply, s.answering = s.reply, nil, false
	}
	if len(frames) == 0 && reply == nil {
		s.subscriber.SetStalled(Flowing)
		return nil
	}
	return &pgheraldv1.AttachResponse{Notifications: frames, Reply: reply}
}

func (s *session) account(size int) {
	s.buffered += size
	s.hub.buffered.Add(int64(size))
}

func (s *session) forget(upTo uint64) {
	for ; s.acknowledged < upTo; s.acknowledged++ {
		s.account(-len(s.replay[0].GetNotifications()) - batchOverhead)
		s.replay[0] = nil
		s.replay = s.replay[1:]
	}
}

// after returns the response that follows a sequence, or nil.
func (s *session) after(sequence uint64) *pgheraldv1.AttachResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	if index := max(sequence, s.acknowledged) - s.acknowledged; index < uint64(len(s.replay)) {
		return s.replay[index]
	}
	return nil
}

func (s *session) close(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end(cause)
}

// end needs s.mu.
func (s *session) end(cause error) {
	if s.closed {
		return
	}
	s.closed = true
	s.subscriber.Close()
	s.forget(s.acknowledged + uint64(len(s.replay)))
	if s.stream != nil {
		s.stream.end(status.Error(codes.Aborted, cause.Error()))
	}
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.hub.mu.Lock()
	delete(s.hub.sessions, s.id)
	s.hub.mu.Unlock()
	s.cluster.Router.log.Info("gateway detached", "gateway", s.name, "database", s.database, "cause", cause)
}

func (s *session) stats() GatewayStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return GatewayStats{
		Name: s.name, Addr: s.addr, Database: s.database, Connected: s.stream != nil, ConnectTime: s.began,
		Channels: s.subscriber.channelCount(), Notifications: s.notifications,
		BufferedBytes: s.buffered, Resumes: max(s.streams-1, 0),
	}
}

// atHub says, for a gateway's clients, why the hub ended its session.
func (l *Loss) atHub() error {
	if l.cause != nil {
		return fmt.Errorf("the hub lost its source (%s): %w", l.Reason, l.cause)
	}
	return fmt.Errorf("the gateway fell further behind than the hub can replay (%s)", l.Reason)
}

func toRefusal(err error) *pgheraldv1.Refusal {
	if err == nil {
		return nil
	}
	cause := wire.Errorf("08006", "%v", err)
	if known := (*pgconn.PgError)(nil); errors.As(err, &known) {
		cause = known
	}
	return &pgheraldv1.Refusal{
		Sqlstate: cause.Code, Message: []byte(cause.Message), Detail: []byte(cause.Detail), Hint: []byte(cause.Hint),
	}
}

func toStrings(names [][]byte) []string {
	list := make([]string, len(names))
	for i, name := range names {
		list[i] = string(name)
	}
	return list
}
