package outbox

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	headerAggregate = "Pgherald-Aggregate-Id"
	headerEventType = "Pgherald-Event-Type"

	brokerPatience = 10 * time.Second
	// A subject beyond the server's max_control_line would end the connection at every try.
	maxSubjectBytes = 1024

	messageTooLarge jetstream.ErrorCode = 10054
	headerTooLarge  jetstream.ErrorCode = 10097
)

// broker publishes to NATS JetStream. It never reconnects or buffers by itself:
// after any failure the connection is closed and the batch is published again.
type broker struct {
	settings *settings
	conn     *nats.Conn // nil while there is none
	js       jetstream.JetStream
	stream   jetstream.Stream
	closed   chan struct{}
}

func validSubject(subject string) bool {
	for token := range strings.SplitSeq(subject, ".") {
		if token == "" || token == "*" || token == ">" {
			return false
		}
	}
	return len(subject) <= maxSubjectBytes && !strings.ContainsFunc(subject, func(r rune) bool { return r <= ' ' || r == 0x7f })
}

// validHeader reports whether a value arrives as it was sent.
func validHeader(value string) bool {
	return !strings.ContainsAny(value, "\r\n") && strings.Trim(value, " \t") == value
}

// open connects unless it is connected, and finds or creates the stream.
func (b *broker) open(ctx context.Context) error {
	if b.conn != nil && !b.conn.IsClosed() {
		return nil
	}
	b.close()
	closed := make(chan struct{})
	options := []nats.Option{
		nats.Name("pgherald relay " + b.settings.Name), nats.NoReconnect(), nats.FlusherTimeout(brokerPatience),
		nats.ClosedHandler(func(*nats.Conn) { close(closed) }),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}), // reported through LastError
	}
	if b.settings.NATSCredentials != "" {
		options = append(options, nats.UserCredentials(b.settings.NATSCredentials))
	}
	if b.settings.NATSCAFile != "" {
		options = append(options, nats.RootCAs(b.settings.NATSCAFile))
	}
	conn, err := nats.Connect(b.settings.To, options...)
	if errors.Is(err, nats.ErrAuthorization) || errors.As(err, new(*fs.PathError)) || errors.As(err, new(*tls.CertificateVerificationError)) {
		return refuse("connect to NATS: %w: check the URL's user and password, --nats-credentials and --nats-ca-file", err)
	} else if err != nil {
		return fmt.Errorf("connect to NATS: %w", err)
	}
	b.conn, b.closed = conn, closed
	if b.js, err = jetstream.New(conn, jetstream.WithPublishAsyncMaxPending(2*batchEvents)); err == nil {
		err = b.findStream(ctx)
	}
	if err != nil {
		return b.fail(fmt.Errorf("find the JetStream stream for %s.>: %w", b.settings.NATSSubject, err))
	}
	return nil
}

func (b *broker) findStream(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	subjects := b.settings.NATSSubject + ".>"
	name, err := b.js.StreamNameBySubject(ctx, subjects)
	switch {
	case err == nil:
		b.stream, err = b.js.Stream(ctx, name)
	case errors.Is(err, jetstream.ErrStreamNotFound):
		name = "pgherald_" + notInAName.ReplaceAllString(strings.ToLower(b.settings.NATSSubject), "_")
		b.stream, err = b.js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subjects}})
	case errors.Is(err, nats.ErrNoResponders):
		err = fmt.Errorf("%w: is JetStream enabled (nats-server -js)?", err)
	}
	return err
}

// fail closes the connection and adds what the server last said, such as a permission's refusal.
func (b *broker) fail(err error) error {
	if last := b.conn.LastError(); last != nil && !errors.Is(err, last) {
		err = fmt.Errorf("%w (%w)", err, last)
	}
	b.close()
	return err
}

func (b *broker) close() {
	if b.conn == nil {
		return
	}
	if b.js != nil {
		b.js.CleanupPublisher()
	}
	b.conn.Close()
	b.conn, b.js = nil, nil
}

// flight is a message that awaits its acknowledgement, and its aggregate's later events.
type flight struct {
	events []*event
	ack    jetstream.PubAckFuture
}

// publish returns nil once each event is in the stream or has a problem.
//
// An aggregate has one message in flight. With two, the broker could refuse the
// first and accept the second, and the retry would put them out of order.
func (b *broker) publish(ctx context.Context, events []event) error {
	var lines [][]*event
	lineOf := map[string]int{}
	for i := range events {
		e := &events[i]
		if !e.sendable() {
			continue
		}
		if line, found := lineOf[string(e.aggregate)]; found && e.aggregate != nil {
			lines[line] = append(lines[line], e)
			continue
		}
		if e.aggregate != nil {
			lineOf[string(e.aggregate)] = len(lines)
		}
		lines = append(lines, []*event{e})
	}
	if len(lines) == 0 {
		return nil
	}
	if err := b.open(ctx); err != nil {
		return err
	}
	if err := b.checkSubjects(ctx, events); err != nil {
		return b.fail(fmt.Errorf("find the streams of the subjects: %w", err))
	}
	if err := b.fly(ctx, lines); err != nil {
		return b.fail(fmt.Errorf("publish to NATS: %w", err))
	}
	return nil
}

// checkSubjects gives a problem to the events that no stream would take, if the
// relay's stream covers only some of its subjects. Retrying them would hold back all others.
func (b *broker) checkSubjects(ctx context.Context, events []event) error {
	prefix := b.settings.NATSSubject + "."
	if slices.ContainsFunc(b.stream.CachedInfo().Config.Subjects, func(subject string) bool {
		start, open := strings.CutSuffix(subject, ">")
		return open && strings.HasPrefix(prefix, start)
	}) {
		return nil
	}
	covered := map[string]bool{}
	for i := range events {
		e := &events[i]
		subject := prefix + string(e.eventType)
		if !e.sendable() || !validSubject(subject) {
			continue
		}
		if _, known := covered[subject]; !known {
			var err error
			if covered[subject], err = b.hasStream(ctx, subject); err != nil {
				return err
			}
		}
		if !covered[subject] {
			e.problem = "no stream covers the subject " + subject
		}
	}
	return nil
}

func (b *broker) hasStream(ctx context.Context, subject string) (bool, error) {
	if slices.Contains(b.stream.CachedInfo().Config.Subjects, subject) {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	_, err := b.js.StreamNameBySubject(ctx, subject)
	if !errors.Is(err, jetstream.ErrStreamNotFound) {
		return err == nil, err
	}
	// If the relay's own stream is missing too, that is an outage, and no fault of the row.
	_, err = b.stream.Info(ctx)
	return false, err
}

func (b *broker) fly(ctx context.Context, lines [][]*event) error {
	var flights []flight
	launch := func(line []*event) error {
		for ; len(line) > 0; line = line[1:] {
			ack, err := b.send(line[0])
			if ack != nil {
				flights = append(flights, flight{line, ack})
			}
			if ack != nil || err != nil {
				return err
			}
		}
		return nil
	}
	for _, line := range lines {
		if err := launch(line); err != nil {
			return err
		}
	}
	timeout := time.NewTimer(brokerPatience)
	defer timeout.Stop()
	for ; len(flights) > 0; flights = flights[1:] {
		f := flights[0]
		timeout.Reset(brokerPatience)
		if err := b.await(ctx, f, timeout.C); err != nil {
			return err
		}
		if err := launch(f.events[1:]); err != nil {
			return err
		}
	}
	return nil
}

// send returns nil and no error for an event that cannot be a message, and gives it its problem.
func (b *broker) send(e *event) (jetstream.PubAckFuture, error) {
	id, subject := b.settings.NATSIDPrefix+string(e.id), b.settings.NATSSubject+"."+string(e.eventType)
	switch {
	case len(e.id) == 0 || !validHeader(id):
		e.problem = "the id cannot be a message id: it is null or empty, or has a line break or a space at an end"
	case !validHeader(string(e.aggregate)):
		e.problem = "the aggregate cannot be a header: it has a line break or a space at an end"
	case !validSubject(subject):
		e.problem = fmt.Sprintf("the event type cannot end a subject: that must be at most %d bytes of words separated by dots, without spaces or wildcards", maxSubjectBytes)
	}
	if e.problem != "" {
		return nil, nil
	}
	header := nats.Header{jetstream.MsgIDHeader: {id}, headerEventType: {string(e.eventType)}}
	if e.aggregate != nil {
		header[headerAggregate] = []string{string(e.aggregate)}
	}
	ack, err := b.js.PublishMsgAsync(&nats.Msg{Subject: subject, Header: header, Data: e.payload}, jetstream.WithRetryAttempts(0))
	if errors.Is(err, nats.ErrMaxPayload) {
		e.problem = fmt.Sprintf("the message exceeds the broker's max_payload of %d bytes", b.conn.MaxPayload())
		return nil, nil
	}
	return ack, err
}

func (b *broker) await(ctx context.Context, f flight, timeout <-chan time.Time) error {
	select {
	case ack := <-f.ack.Ok():
		if ack.Duplicate {
			return b.checkRepeat(ctx, f, ack)
		}
		return nil
	case err := <-f.ack.Err():
		if refused, ok := errors.AsType[*jetstream.APIError](err); ok && (refused.ErrorCode == messageTooLarge || refused.ErrorCode == headerTooLarge) {
			f.events[0].problem = "the stream refuses the message: " + refused.Description
			return nil
		}
		return fmt.Errorf("subject %s: %w", f.ack.Msg().Subject, err)
	case <-b.closed:
		return nats.ErrConnectionClosed
	case <-timeout:
		return fmt.Errorf("no acknowledgement within %s", brokerPatience)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// checkRepeat makes sure that a message dropped as a repeat was one. Another
// event with the same id, from this table or another, would vanish otherwise.
func (b *broker) checkRepeat(ctx context.Context, f flight, ack *jetstream.PubAck) error {
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	stream := b.stream
	if ack.Stream != stream.CachedInfo().Config.Name {
		var err error
		if stream, err = b.js.Stream(ctx, ack.Stream); err != nil {
			return err
		}
	}
	first, err := stream.GetMsg(ctx, ack.Sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil // consumed already, so there is nothing to compare with
	} else if err != nil {
		return fmt.Errorf("read the message that a repeat was dropped for: %w", err)
	}
	// Not the subject, which a stream may transform.
	ours := f.ack.Msg()
	if !bytes.Equal(first.Data, ours.Data) || first.Header.Get(headerAggregate) != ours.Header.Get(headerAggregate) ||
		first.Header.Get(headerEventType) != ours.Header.Get(headerEventType) {
		f.events[0].problem = fmt.Sprintf("message %d of stream %s is another event with the same id: ids must be unique, "+
			"and tables that share a stream need nats_id_prefix", ack.Sequence, ack.Stream)
	}
	return nil
}
