package fanout

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/scheduler"
)

// resumer serves a call of Subscribe that has positions.
type resumer struct {
	hub        *Hub
	request    *pgheraldv1.SubscribeRequest
	stream     pgheraldv1.Notifications_SubscribeServer
	feed       published.Feed
	hasPlain   bool // some channel has no position, so a loss cannot be made up for
	subscribed bool
}

func (h *Hub) subscribeFrom(request *pgheraldv1.SubscribeRequest, stream pgheraldv1.Notifications_SubscribeServer) error {
	names := slices.Compact(slices.Sorted(slices.Values(request.GetChannels())))
	for name, position := range request.GetAfter() {
		if _, listed := slices.BinarySearch(names, name); !listed {
			return status.Errorf(codes.InvalidArgument, "after has a position for %.80q, which is not in channels", name)
		}
		if position < published.Oldest {
			return status.Errorf(codes.InvalidArgument, "the position for %q must be -2 or more, not %d", name, position)
		}
	}
	r := &resumer{hub: h, request: request, stream: stream, hasPlain: len(names) > len(request.GetAfter())}
	r.feed = published.Feed{Positions: maps.Clone(request.GetAfter()), Deliver: func(m published.Message) error {
		return r.send(withPayload(&pgheraldv1.Notification{Channel: m.Channel, Position: m.Position}, m.Payload))
	}}
	// The work may be stuck on a full stream, which only the handler's return frees.
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	h.helpers.Go(func() { end(r.run(ctx)) })
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-h.stopping:
		return errHubStopping
	}
}

func (r *resumer) run(ctx context.Context) error {
	defer r.hub.history.release(r.request.GetDatabase(), &r.feed)
	var backoff scheduler.Backoff
	for {
		err := r.follow(ctx)
		if !r.subscribed || r.hasPlain || published.Lasting(err) || !backoff.Sleep(ctx) {
			return resumeStatus(err)
		}
	}
}

// follow listens, catches up, and then passes notifications on until some are lost.
func (r *resumer) follow(ctx context.Context) error {
	woken, listening := make(chan struct{}, 1), make(chan error, 1)
	s := r.hub.router.Subscribe(r.request.GetDatabase(), func() { signal(woken) })
	defer s.Close()
	s.SetStalled(InTransaction) // What overflows meanwhile is read from history too.
	s.Listen(r.request.GetChannels(), func(err error) { listening <- err })
	select {
	case err := <-listening:
		if err != nil {
			return err
		}
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	for {
		frames, loss := s.Read(nil, batchSize)
		s.SetStalled(SocketFull) // Send may block.
		for frame := range notification.Frames(frames) {
			if err := r.pass(ctx, frame); err != nil {
				return err
			}
		}
		s.SetStalled(Flowing)
		if loss != nil {
			return lossStatus(loss)
		}
		if len(frames) == 0 {
			select {
			case <-woken:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

func (r *resumer) catchUp(ctx context.Context) error {
	// Only now, since LISTEN has shown that the database exists.
	if err := r.hub.history.acquire(r.hub.options.History, r.request.GetDatabase(), &r.feed); err != nil {
		return err
	}
	last, err := r.feed.Check(ctx)
	if err != nil {
		return err
	}
	if !r.subscribed {
		r.subscribed = true
		event := &pgheraldv1.SubscribeResponse_Subscribed{Subscribed: &pgheraldv1.Subscribed{LastPositions: last}}
		if err := r.stream.Send(&pgheraldv1.SubscribeResponse{Event: event}); err != nil {
			return err
		}
	}
	return r.feed.CatchUp(ctx, last)
}

func (r *resumer) pass(ctx context.Context, frame []byte) error {
	fields, _ := notification.Parse(frame)
	if _, hasPosition := r.feed.Positions[string(fields.Channel)]; hasPosition {
		return r.feed.Notified(ctx, string(fields.Channel), string(fields.Payload))
	}
	return r.send(toNotification(frame))
}

func (r *resumer) send(message *pgheraldv1.Notification) error {
	return r.stream.Send(&pgheraldv1.SubscribeResponse{Event: &pgheraldv1.SubscribeResponse_Notification{Notification: message}})
}

func resumeStatus(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if errors.Is(err, published.ErrPruned) || errors.Is(err, published.ErrAhead) {
		return status.Error(codes.OutOfRange, err.Error())
	}
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && (refusal.Code == "3F000" || refusal.Code == "42883") {
		return status.Errorf(codes.FailedPrecondition, "positions need the schema pgherald, which pgherald migrate installs: %s", refusal.Message)
	}
	return refusalStatus(err)
}

// historyPools has a small pool for each database that has streams with positions. The zero value is ready to use.
type historyPools struct {
	mu    sync.Mutex
	pools map[string]*historyPool
}

type historyPool struct {
	*pgxpool.Pool
	users int
}

// acquire gives f the database's pool, unless f has it.
func (p *historyPools) acquire(configFor func(string) *pgx.ConnConfig, database string, f *published.Feed) error {
	if f.DB != nil {
		return nil
	}
	if configFor == nil || configFor(database) == nil {
		return status.Errorf(codes.PermissionDenied, "this hub does not read history in the database %q: add it to job_databases", database)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pools[database] == nil {
		pool, err := newHistoryPool(func() *pgx.ConnConfig { return configFor(database) })
		if err != nil {
			return err
		}
		if p.pools == nil {
			p.pools = map[string]*historyPool{}
		}
		p.pools[database] = &historyPool{Pool: pool}
	}
	p.pools[database].users++
	f.DB = p.pools[database]
	return nil
}

func (p *historyPools) release(database string, f *published.Feed) {
	if f.DB == nil {
		return
	}
	p.mu.Lock()
	pool := p.pools[database]
	pool.users--
	unused := pool.users == 0
	if unused {
		delete(p.pools, database)
	}
	p.mu.Unlock()
	if unused {
		pool.Close()
	}
}

// newHistoryPool asks for the configuration at each connection, since the primary may move.
func newHistoryPool(current func() *pgx.ConnConfig) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig("sslmode=disable pool_max_conns=4 pool_health_check_period=1s")
	if err != nil {
		return nil, err
	}
	config.MaxConnIdleTime = time.Second // Streams that keep up then hold no backend.
	config.BeforeConnect = func(_ context.Context, next *pgx.ConnConfig) error {
		allowed := current()
		if allowed == nil {
			return errors.New("history may no longer be read in this database")
		}
		*next = *allowed.Copy()
		next.RuntimeParams["application_name"] = "pgherald history"
		next.RuntimeParams["search_path"] = "pg_catalog, pg_temp" // The database's owner can set another default.
		return nil
	}
	return pgxpool.NewWithConfig(context.Background(), config)
}
