package fanout

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/wire"
)

const (
	// followBatch is how many bytes of notifications a follower takes out of the counted queues at a time.
	followBatch = 16 << 10
	// historyShare of the total bound is for pages of history.
	historyShare = 4
	// maxConvertedName is the size in UTF-8 of the longest name in any encoding.
	maxConvertedName = 4 * 63
)

// Databases is how a Router's gRPC calls and event streams reach a database. Without
// it they read no history, and take names and payloads in the database's encoding.
type Databases struct {
	// Resolve turns the name that a client would connect to into the Router of its cluster,
	// and the name that the Source and the other fields of that Router take.
	Resolve func(name string) (*Router, string)
	// Connect returns a configuration of the caller's own.
	Connect func(database string) *pgx.ConnConfig
	// ConnectHistory is Connect for the connections that run the schema pgherald, which it may refuse.
	ConnectHistory func(database string) *pgx.ConnConfig
	// HasHistory reports whether the schema pgherald may be run there.
	HasHistory func(database string) bool
}

// subscription is what a follower is asked for. Names are in UTF-8.
type subscription struct {
	peer     Peer
	database string
	channels []string
	start    published.Start // has those of the channels that carry published messages
	sink     published.Sink
	// plain gets the notifications of the other channels.
	plain func(channel string, sender uint32, payload []byte) error
}

// follower serves a subscriber that is not a Postgres client: a gRPC call, or a browser's stream.
// It has no goroutine of its own. Its owner calls open, then pump after each wake, and at last close.
type follower struct {
	router     *Router
	database   string
	subscriber *Subscriber
	sink       published.Sink
	feed       *published.Feed // nil without published channels
	plain      func(channel string, sender uint32, payload []byte) error
	plainNames []string // sorted; their losses cannot be made up for

	converts  bool              // until the database is known to need no conversion
	names     map[string]string // in UTF-8, by those in the database's encoding that differ
	mustCheck bool
}

// follow does no I/O. Wake is called as for Router.Subscribe.
func (r *Router) follow(wanted subscription, wake func()) *follower {
	if r.reach != nil {
		r, wanted.database = r.reach.Resolve(wanted.database)
	}
	f := &follower{router: r, database: wanted.database, sink: wanted.sink, plain: wanted.plain, converts: r.reach != nil}
	for _, name := range wanted.channels {
		if _, isPublished := wanted.start.Positions[name]; !isPublished {
			f.plainNames = append(f.plainNames, name)
		}
	}
	slices.Sort(f.plainNames)
	if len(wanted.start.Positions) > 0 {
		f.feed = r.history.NewFeed(f.database, wanted.start, wanted.sink)
	}
	f.subscriber = r.Subscribe(f.database, wake)
	f.subscriber.SetPeer(wanted.peer)
	f.subscriber.SetStalled(SocketFull) // Whenever it is not read, its sink is full or it reads history.
	return f
}

func (f *follower) close() { f.subscriber.Close() }

// open listens on the subscription's channels, and tells the sink that it is ready.
func (f *follower) open(ctx context.Context, channels []string) error {
	channels, err := f.convertNames(ctx, channels)
	if err != nil {
		return err
	}
	if f.feed != nil {
		channels = append(channels, published.EpochChannel)
	}
	listening := make(chan error, 1)
	f.subscriber.Listen(channels, func(err error) { listening <- err })
	select {
	case err = <-listening:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	switch {
	case err != nil:
		return err
	case f.feed == nil:
		return f.sink.Ready(nil, nil)
	case f.router.reach == nil || !f.router.reach.HasHistory(f.database): // Only now, since LISTEN has shown that it exists.
		return noHistoryError{wire.Errorf("42501", "history is not read in the database %q: add it to job_databases", f.database)}
	}
	return f.feed.Check(ctx)
}

// converter keeps plain channels working in a database whose schema may not be run.
func (f *follower) converter() *published.History {
	if f.feed == nil {
		return f.router.conversions
	}
	return f.router.history
}

// convertNames returns the names in the database's encoding.
func (f *follower) convertNames(ctx context.Context, channels []string) ([]string, error) {
	channels = slices.Clone(channels)
	var indexes []int
	var foreign [][]byte
	for i, name := range channels {
		if f.converts && !published.IsASCII(name) && len(name) <= maxConvertedName {
			indexes, foreign = append(indexes, i), append(foreign, []byte(name))
		} else if err := notification.CheckChannel(name); err != nil {
			return nil, err
		}
	}
	if len(foreign) == 0 {
		return channels, nil
	}
	converted, err := f.converter().Convert(ctx, f.database, foreign, false)
	if err != nil {
		return nil, err
	}
	f.converts, f.names = converted != nil, map[string]string{}
	for i, name := range converted {
		f.names[string(name)] = channels[indexes[i]]
		channels[indexes[i]] = string(name)
	}
	return channels, nil
}

// pump delivers until nothing is left. It waits out a Postgres that does not answer, unless a plain channel would miss something meanwhile.
func (f *follower) pump(ctx context.Context) error {
	var backoff scheduler.Backoff
	for {
		err := f.drain(ctx)
		if err == nil || !errors.As(err, &published.QueryError{}) || published.Lasting(err) || len(f.plainNames) > 0 || !backoff.Sleep(ctx) {
			return err
		}
		f.mustCheck = true
	}
}

func (f *follower) drain(ctx context.Context) error {
	for {
		if err := f.catchUp(ctx); err != nil {
			return err
		}
		frames, loss := f.subscriber.Read(nil, followBatch)
		if len(frames) == 0 && loss == nil {
			return f.sink.Flush()
		}
		if f.feed != nil {
			f.feed.NextRound()
		}
		for frame := range notification.Frames(frames) {
			if err := f.pass(ctx, frame); err != nil {
				return err
			}
		}
		switch {
		case loss == nil:
		case len(f.plainNames) > 0:
			return lossStatus(loss)
		case loss.cause == nil: // The end of a gap is told too, and is the time to look.
			f.mustCheck = true
		}
	}
}

func (f *follower) catchUp(ctx context.Context) error {
	if f.feed == nil {
		return nil
	}
	if f.mustCheck {
		f.mustCheck = false
		if err := f.feed.Check(ctx); err != nil {
			return err
		}
	}
	return f.feed.CatchUp(ctx)
}

func (f *follower) pass(ctx context.Context, frame []byte) error {
	fields, _ := notification.Parse(frame)
	name, differs := f.names[string(fields.Channel)]
	if !differs {
		name = string(fields.Channel)
	}
	if name == published.EpochChannel {
		f.mustCheck = true
		if err := f.catchUp(ctx); err != nil {
			return err
		}
	}
	if f.feed != nil && f.feed.Has(name) {
		return f.feed.Notified(ctx, name, fields.Sender, fields.Payload)
	}
	if _, isPlain := slices.BinarySearch(f.plainNames, name); !isPlain {
		return nil
	}
	payload, err := f.toUTF8(ctx, fields.Payload)
	if err != nil {
		return err
	}
	return f.plain(name, fields.Sender, payload)
}

// toUTF8 leaves a payload as it is that has no equivalent.
func (f *follower) toUTF8(ctx context.Context, payload []byte) ([]byte, error) {
	if !f.converts || published.IsASCII(payload) {
		return payload, nil
	}
	converted, err := f.converter().Convert(ctx, f.database, [][]byte{payload}, true)
	switch {
	case published.IsBadData(err):
		return payload, nil
	case err != nil:
		return nil, err
	case converted == nil:
		f.converts = false
		return payload, nil
	}
	return converted[0], nil
}

const needsSchema = "published messages need the present schema pgherald, which pgherald migrate installs"

func lacksSchema(err error) bool {
	state := toRefusal(err).GetSqlstate()
	return state == "3F000" || state == "42883"
}

// noHistoryError is this process's own refusal, not Postgres's.
type noHistoryError struct{ error }

func (e noHistoryError) Unwrap() error { return e.error }
