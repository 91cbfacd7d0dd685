package outbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// badJob is the job queue's refusal of some job's content, which trying again will not change.
type badJob struct{ *pgconn.PgError }

// queueJobs adds the statements that enqueue the events' jobs. Events that cannot be jobs get their problem.
func (s *sender) queueJobs(statements *pgx.Batch, events []event) {
	var jobs []byte
	flush := func() {
		jobs[0] = '[' // in place of the first job's comma
		statements.Queue("SELECT count(*) FROM pgherald.enqueue_many($1)", json.RawMessage(append(jobs, ']'))).Fn = func(results pgx.BatchResults) error {
			_, err := results.Exec()
			// Data exceptions, limits such as the depth of JSON, and escapes that the database's encoding cannot convert.
			if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && (sqlClass(err) == "22" || sqlClass(err) == "54" || sqlClass(err) == "0A") {
				return badJob{pgErr}
			}
			return err
		}
		jobs = nil
	}
	for i := range events {
		if events[i].sendable() {
			jobs = s.settings.appendJobs(jobs, &events[i])
		}
		// Routes multiply a batch. A job takes over 32 bytes, so this also stays below enqueue_many's 100,000.
		if len(jobs) >= batchBytes/2 {
			flush()
		}
	}
	if len(jobs) > 0 {
		flush()
	}
}

func putAside(events []event, cause badJob) {
	for i := range events {
		events[i].problem = "the job queue refuses it: " + cause.Message
	}
}

// appendJobs appends each of the event's jobs, as enqueue_many takes it, after a comma.
func (s *settings) appendJobs(dst []byte, e *event) []byte {
	// Being one whole JSON value is also what keeps a payload inside its job.
	if e.payload != nil && (!json.Valid(e.payload) || !utf8.Valid(e.payload)) {
		e.problem = fmt.Sprintf("column %q is not valid JSON", s.PayloadColumn)
		return dst
	}
	if e.meta != nil && !json.Valid(e.meta) {
		e.problem = fmt.Sprintf("column %q is not valid JSON", s.MetaColumn)
		return dst
	}
	before := len(dst)
	for i := range s.Routes {
		if route := &s.Routes[i]; len(route.Types) == 0 || matchesAny(route.Types, string(e.eventType)) {
			var key []byte
			if len(e.aggregate) > 0 {
				key = slices.Concat(e.aggregate, []byte{':'}, []byte(route.Handler))
			}
			dst = appendJob(dst, route.Queue, []byte(route.Handler), key)
			dst = strconv.AppendInt(append(dst, `,"priority":`...), int64(route.Priority), 10)
			dst = strconv.AppendInt(append(dst, `,"max_attempts":`...), int64(route.MaxAttempts), 10)
			dst = appendArgs(dst, e, route.Envelope)
		}
	}
	switch {
	case len(dst) > before:
	case s.queue != "":
		dst = appendArgs(appendJob(dst, s.queue, e.eventType, e.aggregate), e, false)
	default:
		e.problem = fmt.Sprintf("no route matches the event type %.255q", e.eventType)
	}
	return dst
}

func appendJob(dst []byte, queue string, kind, key []byte) []byte {
	dst = appendJSONString(append(dst, `,{"queue":`...), []byte(queue))
	dst = appendJSONString(append(dst, `,"kind":`...), kind)
	if len(key) > 0 {
		dst = appendJSONString(append(dst, `,"key":`...), key)
	}
	return dst
}

// appendArgs ends the job that appendJob began.
func appendArgs(dst []byte, e *event, envelope bool) []byte {
	payload := e.payload
	if payload == nil {
		payload = []byte("{}")
	}
	if e.meta != nil {
		dst = append(append(dst, `,"meta":`...), e.meta...)
	}
	dst = append(dst, `,"args":`...)
	if !envelope {
		return append(append(dst, payload...), '}')
	}
	dst = appendJSONString(append(dst, `{"id":`...), e.id)
	dst = appendJSONString(append(dst, `,"aggregate_id":`...), e.aggregate)
	dst = appendJSONString(append(dst, `,"event_type":`...), e.eventType)
	return append(append(append(dst, `,"payload":`...), payload...), "}}"...)
}
