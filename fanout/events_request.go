package fanout

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/token"
)

// httpRefusal is an answer that makes a plain EventSource give up.
type httpRefusal struct {
	status int
	reason string
}

func (r httpRefusal) Error() string { return r.reason }

func refuse(status int, format string, args ...any) error {
	return httpRefusal{status, fmt.Sprintf(format, args...)}
}

// streamRequest is what a request asks for, and may have.
type streamRequest struct {
	database string
	channels []string
	cursor   published.Cursor
	resumes  bool
	expires  time.Time
}

func (e *Events) serve(w http.ResponseWriter, r *http.Request) {
	access := e.options.Access()
	err := allowOrigin(w.Header(), r.Header.Get("Origin"), access.Origins)
	switch {
	case err != nil:
	case r.Method == http.MethodOptions:
		w.Header().Set("Access-Control-Allow-Headers", "Authorization, Last-Event-ID, Cache-Control")
		w.Header().Set("Access-Control-Max-Age", "7200")
		w.WriteHeader(http.StatusNoContent)
	case r.Method != http.MethodGet:
		w.Header().Set("Allow", "GET, OPTIONS")
		err = refuse(http.StatusMethodNotAllowed, "a stream is opened with GET")
	default:
		var request streamRequest
		if request, err = readRequest(r, access.Tokens); err == nil {
			err = e.stream(w, r, request)
		}
	}
	if err != nil {
		e.tell(w, err)
	}
}

// allowOrigin lets a listed site read the answer, a refusal too.
func allowOrigin(answer http.Header, origin string, allowed []string) error {
	answer.Set("Vary", "Origin")
	if origin == "" {
		return nil
	}
	if !slices.Contains(allowed, origin) && !slices.Contains(allowed, "*") {
		return refuse(http.StatusForbidden, "the origin %.200q is not in events_origins", origin)
	}
	answer.Set("Access-Control-Allow-Origin", origin)
	return nil
}

func readRequest(r *http.Request, tokens *token.Verifier) (request streamRequest, err error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return request, refuse(http.StatusBadRequest, "the query is malformed: escape each value")
	}
	offered := query.Get("token")
	if scheme, credentials, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		offered = strings.TrimSpace(credentials)
	}
	if offered == "" {
		return request, refuse(http.StatusUnauthorized, "give a token, as Authorization: Bearer or as ?token=")
	}
	grant, err := tokens.Verify(r.Context(), offered)
	if errors.Is(err, token.ErrNoKeys) {
		return request, err
	} else if err != nil {
		return request, refuse(http.StatusUnauthorized, "%v", err)
	}
	if checkDatabase(grant.Database) != nil {
		return request, refuse(http.StatusUnauthorized, "the token's database must have 1 to 63 bytes, none of them zero")
	}
	if slices.ContainsFunc(query["database"], func(name string) bool { return name != grant.Database }) {
		return request, refuse(http.StatusForbidden, "the token is for another database")
	}
	if request.channels, err = readChannels(query["channel"], grant); err != nil {
		return request, err
	}
	// An EventSource that reconnects repeats its URL, so the header is the later one.
	cursor := cmp.Or(r.Header.Get("Last-Event-ID"), query.Get("after"))
	if request.cursor, err = published.ParseCursor(cursor); err != nil {
		return request, refuse(http.StatusBadRequest, "%v", err)
	}
	request.database, request.expires, request.resumes = grant.Database, grant.Expires, cursor != ""
	return request, nil
}

func readChannels(asked []string, grant token.Grant) ([]string, error) {
	channels := slices.Compact(slices.Sorted(slices.Values(asked)))
	if len(channels) == 0 || len(channels) > published.MaxCursorChannels {
		return nil, refuse(http.StatusBadRequest, "give 1 to %d channels, each as ?channel=, not %d", published.MaxCursorChannels, len(channels))
	}
	for i, name := range channels {
		if !utf8.ValidString(name) {
			return nil, refuse(http.StatusBadRequest, "the channel %.80q is not UTF-8", name)
		}
		if !grant.Allows(name) {
			return nil, refuse(http.StatusForbidden, "the token does not allow the channel %.80q", name)
		}
		channels[i] = strings.Clone(name) // or it would keep the whole request in memory
	}
	return channels, nil
}

// tell answers a request whose stream has not begun. What may pass by itself
// is an empty stream, since an EventSource comes back only after a 200.
func (e *Events) tell(w http.ResponseWriter, err error) {
	refusal, lasts := errors.AsType[httpRefusal](err)
	if !lasts {
		refusal, lasts = e.explain(err)
	}
	if !lasts {
		e.router.log.Debug("a stream could not begin", "error", err)
		setStreamHeaders(w.Header())
		_, _ = fmt.Fprintf(w, "%s: not available at present\n\n", appendRetry(nil)) // The peer may have gone.
		return
	}
	e.countRefusal(refusal.status)
	if refusal.status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, refusal.reason, refusal.status)
}

// explain words a refusal of Postgres's that no retry cures. What only an operator should see goes to the log.
func (e *Events) explain(err error) (_ httpRefusal, lasts bool) {
	switch cause := toRefusal(err); {
	case !published.Lasting(err):
		return httpRefusal{}, false
	case published.IsBadData(err):
		return httpRefusal{http.StatusBadRequest, string(cause.GetMessage())}, true
	case cause.GetSqlstate() == "3D000":
		return httpRefusal{http.StatusNotFound, "the token's database does not exist"}, true
	case errors.As(err, &noHistoryError{}):
		return httpRefusal{http.StatusForbidden, string(cause.GetMessage())}, true
	case lacksSchema(err):
		return httpRefusal{http.StatusInternalServerError, needsSchema}, true
	case errors.As(err, &jobtrust.Refusal{}): // the scheduler logs the rest, which names roles
		return httpRefusal{http.StatusForbidden, "history is not read in the token's database: add it to job_databases"}, true
	}
	e.router.log.Warn("a stream could not begin", "error", err)
	return httpRefusal{http.StatusInternalServerError, "Postgres refuses this server; its log has the cause"}, true
}
