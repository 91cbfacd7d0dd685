package web

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"
)

// endpoint returns what is to be sent as JSON.
type endpoint func(*http.Request) (any, error)

// failure is the body of every answer of the API that is not a success.
type failure struct {
	status  int
	Message string `json:"error"`
	Hint    string `json:"hint,omitempty"`
}

func (f failure) Error() string { return f.Message }

// partialFailure also says how far a change to many jobs had come.
type partialFailure struct {
	failure
	progress
}

func badRequest(format string, args ...any) failure {
	return failure{status: http.StatusBadRequest, Message: fmt.Sprintf(format, args...)}
}

func (s *Site) addAPI(routes *http.ServeMux) {
	const database = "/api/databases/{database}"
	unknown := func(r *http.Request) (any, error) { return nil, noRoute(r) }
	for pattern, serve := range map[string]endpoint{
		"GET /page.json":     s.overview,
		"GET /api/overview":  s.overview,
		"GET /api/status":    s.status,
		"GET /api/clients":   s.clients,
		"GET /api/channels":  s.channels,
		"GET /api/listeners": s.listeners,
		"GET /api/losses":    s.losses,

		"GET /api/databases":              s.databases,
		"GET " + database + "/queues":     s.queues,
		"GET " + database + "/jobs":       s.forAdmins(s.listJobs),
		"GET " + database + "/jobs/count": s.forAdmins(s.countJobs),
		"GET " + database + "/jobs/plan":  s.forAdmins(s.planChange),
		"GET " + database + "/jobs/{id}":  s.forAdmins(s.showJob),
		"GET " + database + "/schedules":  s.forAdmins(s.schedules),
		"GET " + database + "/set-aside":  s.forAdmins(s.setAside),

		"GET " + database + "/queues/{queue}/tenants": s.forAdmins(s.tenants),

		"POST /api/clients/{id}/{action}":               s.forAdmins(s.changeClient),
		"POST " + database + "/jobs/{action}":           s.forAdmins(s.changeJobs),
		"POST " + database + "/jobs/{id}/{action}":      s.forAdmins(s.changeJob),
		"POST " + database + "/queues/{queue}/{action}": s.forAdmins(s.changeQueue),

		"GET /api/":  unknown,
		"POST /api/": unknown,
	} {
		routes.Handle(pattern, s.guard(serve))
	}
}

func noRoute(r *http.Request) failure {
	return failure{http.StatusNotFound, fmt.Sprintf("there is no route %s %s", r.Method, r.URL.Path), "docs/console.md lists the routes."}
}

func (s *Site) forAdmins(serve endpoint) endpoint {
	return func(r *http.Request) (any, error) {
		if !s.Admin() {
			return nil, failure{http.StatusForbidden, "jobs' contents and all changes are switched off", "Set http_admin and http_password, and reload pgherald."}
		}
		return serve(r)
	}
}

func (serve endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	answer, err := serve(r)
	w.Header().Set("Content-Type", "application/json")
	if partial, isPartial := errors.AsType[partialFailure](err); isPartial {
		w.WriteHeader(partial.status)
		answer = partial
	} else if err != nil {
		explained := explain(err)
		w.WriteHeader(explained.status)
		answer = explained
	}
	_ = json.NewEncoder(w).Encode(answer) // the browser has gone, if this fails
}

func explain(err error) failure {
	if known, isFailure := errors.AsType[failure](err); isFailure {
		return known
	}
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	if errors.Is(err, context.DeadlineExceeded) || refused && refusal.Code == "57014" {
		return failure{http.StatusGatewayTimeout, "Postgres did not answer in time", "Try again, or narrow the filter."}
	}
	if !refused {
		return failure{http.StatusBadGateway, err.Error(), "Check that Postgres runs; pgherald doctor says more."}
	}
	switch refusal.Code {
	case "PH002", "3D000":
		return failure{http.StatusNotFound, refusal.Message, ""}
	case "3F000", "42P01", "42883", "42703":
		return failure{http.StatusNotFound, "the job schema is missing or out of date: " + refusal.Message, "Run pgherald migrate on this database."}
	case "42501":
		return failure{http.StatusForbidden, refusal.Message, "Grant the service role access with pgherald migrate --grant ROLE. Rows set aside need SELECT on pgherald.relay_set_aside."}
	case "55000":
		return failure{http.StatusConflict, refusal.Message, refusal.Hint}
	case "55P03", "40P01":
		return failure{http.StatusConflict, "another transaction has locked this", "Try again when it has ended."}
	}
	if strings.HasPrefix(refusal.Code, "22") {
		return badRequest("%s", refusal.Message)
	}
	return failure{http.StatusBadGateway, refusal.Message, refusal.Hint}
}

// parameters are those of a request's URL. In a GET, an empty one counts as absent.
type parameters struct {
	url.Values
	err error // the first fault
}

// readParameters refuses whatever it would have to ignore: a filter that is misspelt,
// is sent as a form, or comes from a shell's unset variable must not widen a deletion.
func readParameters(r *http.Request, allowed ...string) *parameters {
	values, err := url.ParseQuery(r.URL.RawQuery)
	p := &parameters{Values: values}
	if err != nil {
		p.err = badRequest("%v", err)
	}
	if r.ContentLength != 0 {
		p.err = badRequest("parameters go in the URL, and the body must be empty")
	}
	for name, given := range values {
		switch {
		case !slices.Contains(allowed, name):
			p.err = badRequest("unknown parameter %q; this route takes [%s]", name, strings.Join(allowed, ", "))
		case len(given) > 1:
			p.err = badRequest("%s is given more than once", name)
		case !isText(given[0]):
			p.err = badRequest("%s is not valid text", name)
		case given[0] == "" && r.Method == http.MethodPost:
			p.err = badRequest("%s is empty; give a value, or leave it out", name)
		}
	}
	return p
}

func isText(given string) bool { return utf8.ValidString(given) && !strings.ContainsRune(given, 0) }

// text returns nil, which is NULL to SQL, for a parameter that is absent.
func (p *parameters) text(name string) any {
	if p.Get(name) == "" {
		return nil
	}
	return p.Get(name)
}

func (p *parameters) number(name string, most int64) any {
	if p.Get(name) == "" {
		return nil
	}
	number, err := strconv.ParseInt(p.Get(name), 10, 64)
	if (err != nil || number < 1 || number > most) && p.err == nil {
		p.err = badRequest("%s must be a whole number from 1 to %d, got %q", name, most, p.Get(name))
	}
	return number
}

func (p *parameters) limit(standard, most int64) int {
	if given, isGiven := p.number("limit", most).(int64); isGiven {
		return int(given)
	}
	return int(standard)
}
