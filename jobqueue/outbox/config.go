package outbox

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// Config describes one relay. Table and one of To and Routes are required.
type Config struct {
	// Name identifies the relay in its database: processes with one name share
	// its checkpoint, and one of them leads. Up to 40 of a-z, 0-9 and _.
	// The default is derived from Table.
	Name string `toml:"name"`
	// Database holds the table. The default is the connection's database.
	Database string `toml:"database"`
	// Table is the table to follow, written as in SQL.
	Table string `toml:"table"`
	// Mode is "wal", the default, or "poll".
	Mode string `toml:"mode"`
	// To is "jobs:QUEUE", or NATS URLs separated by commas. With Routes, its
	// queue gets the events that no route matches.
	To string `toml:"to" secret:""`
	// Routes turn one event into a job for each route that matches it.
	Routes []Route `toml:"route"`
	// IgnoreTypes are patterns, as in Route.Types, of events to pass over.
	IgnoreTypes []string `toml:"ignore_types"`

	// IDColumn defaults to "id".
	IDColumn string `toml:"id_column"`
	// AggregateColumn defaults to "aggregate_id".
	AggregateColumn string `toml:"aggregate_column"`
	// TypeColumn defaults to "event_type".
	TypeColumn string `toml:"type_column"`
	// PayloadColumn defaults to "payload".
	PayloadColumn string `toml:"payload_column"`
	// MetaColumn holds a JSON object that becomes each job's meta. The default is none.
	MetaColumn string `toml:"meta_column"`

	// Backfill relays the rows that the table holds at the relay's first start.
	Backfill bool `toml:"backfill"`
	// BackfillOrder lists the columns that order those rows. The default is the
	// id if it is an integer, and otherwise the order of storage.
	BackfillOrder []string `toml:"backfill_order"`
	// DeleteSent deletes each row from the table once it has been relayed.
	DeleteSent bool `toml:"delete_sent"`
	// Redirect accepts a destination other than the one the relay had before.
	Redirect bool `toml:"redirect"`
	// WarnWALMiB is the retained WAL, in MiB, above which the relay warns. The default is 1024.
	WarnWALMiB int64 `toml:"warn_wal_mib"`

	// NATSSubject precedes the event type in each subject. The default is Name.
	NATSSubject string `toml:"nats_subject"`
	// NATSIDPrefix precedes the event id in each message id, for tables that share a stream.
	NATSIDPrefix string `toml:"nats_id_prefix"`
	// NATSCredentials is the path of a .creds file.
	NATSCredentials string `toml:"nats_credentials"`
	// NATSCAFile is the path of the certificates that vouch for the server.
	NATSCAFile string `toml:"nats_ca_file"`
}

// Route sends matching events to one handler. The job's key is "AGGREGATE:HANDLER",
// so each handler sees an aggregate's events in order and delays no other handler.
type Route struct {
	// Handler is the job's kind. It is required and has no colon.
	Handler string `toml:"handler"`
	// Types are the event types to match; * stands for any text. The default is all.
	Types []string `toml:"types"`
	// Queue defaults to the queue in Config.To.
	Queue string `toml:"queue"`
	// Priority is the job's priority; smaller runs first.
	Priority int `toml:"priority"`
	// MaxAttempts defaults to 10.
	MaxAttempts int `toml:"max_attempts"`
	// Envelope makes the job's arguments an object with the keys id,
	// aggregate_id, event_type and payload, instead of the payload alone.
	Envelope bool `toml:"envelope"`
}

const (
	modeWAL  = "wal"
	modePoll = "poll"

	// With its prefix and a database's OID, a name must fit a slot's 63 bytes.
	maxNameLength      = 40
	defaultMaxAttempts = 10
	mostAttempts       = 10000
	maxKindBytes       = 255
)

var (
	validName  = regexp.MustCompile(`^[a-z0-9_]{1,40}$`)
	validQueue = regexp.MustCompile(`^[a-z0-9_]{1,49}$`)
	notInAName = regexp.MustCompile(`[^a-z0-9_]+`)
)

// settings is a Config that was checked and has its defaults.
type settings struct {
	Config
	queue string // from To; empty for NATS and for routes alone
	nats  bool
}

func (c Config) resolve() (*settings, error) {
	if c.Table == "" {
		return nil, errors.New("table is required: name the table to follow")
	}
	var err error
	if c.Name, err = c.name(); err != nil {
		return nil, err
	}
	c.Mode = cmp.Or(c.Mode, modeWAL)
	if c.Mode != modeWAL && c.Mode != modePoll {
		return nil, fmt.Errorf("mode is %q: it must be wal or poll", c.Mode)
	}
	c.IDColumn = cmp.Or(c.IDColumn, "id")
	c.AggregateColumn = cmp.Or(c.AggregateColumn, "aggregate_id")
	c.TypeColumn = cmp.Or(c.TypeColumn, "event_type")
	c.PayloadColumn = cmp.Or(c.PayloadColumn, "payload")
	if c.WarnWALMiB = cmp.Or(c.WarnWALMiB, 1024); c.WarnWALMiB < 0 {
		return nil, errors.New("warn_wal_mib must be positive")
	}
	s := &settings{Config: c}
	if err := s.resolveDestination(); err != nil {
		return nil, err
	}
	return s, s.resolveRoutes()
}

func (c Config) name() (string, error) {
	if c.Name != "" {
		if !validName.MatchString(c.Name) {
			return "", fmt.Errorf("name %q must be 1 to %d of a-z, 0-9 and _", c.Name, maxNameLength)
		}
		return c.Name, nil
	}
	if c.Table == "" {
		return "", errors.New("give the relay's name or its table")
	}
	// The result is stored, so this derivation must never change.
	table := strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(c.Table, `"`, "")), "public.")
	name := notInAName.ReplaceAllString(table, "_")
	if len(name) > maxNameLength || name == "" {
		name = fmt.Sprintf("%.31s_%08x", name, crc32.ChecksumIEEE([]byte(table)))
	}
	return name, nil
}

func (s *settings) resolveDestination() error {
	queue, isJobs := strings.CutPrefix(s.To, "jobs:")
	switch {
	case s.To == "" && len(s.Routes) == 0:
		return errors.New("to is required: jobs:QUEUE or nats://HOST:PORT")
	case isJobs && !validQueue.MatchString(queue):
		return fmt.Errorf("the queue in %q must be 1 to 49 of a-z, 0-9 and _", s.To)
	case isJobs || s.To == "":
		if s.NATSSubject+s.NATSIDPrefix+s.NATSCredentials+s.NATSCAFile != "" {
			return errors.New("the nats settings need a nats:// destination")
		}
		s.queue = queue
		return nil
	}
	for server := range strings.SplitSeq(s.To, ",") {
		// The text stays out of the error, since it may hold a password.
		u, err := url.Parse(strings.TrimSpace(server))
		if err != nil || u.Hostname() == "" || (u.Scheme != "nats" && u.Scheme != "tls") {
			return errors.New("to must be jobs:QUEUE, or nats://HOST:PORT or tls://HOST:PORT, several separated by commas")
		}
		if strings.Trim(u.Path, "/") != "" || u.RawQuery != "" {
			return errors.New("a NATS URL has no path or query: set the subject with nats_subject")
		}
	}
	if len(s.Routes) > 0 {
		return errors.New("routes make jobs, so they cannot be used with a NATS destination")
	}
	if s.MetaColumn != "" {
		return errors.New("meta_column fills the meta of jobs, so it cannot be used with a NATS destination")
	}
	s.nats = true
	s.NATSSubject = cmp.Or(s.NATSSubject, s.Name)
	if !validSubject(s.NATSSubject) {
		return fmt.Errorf("nats_subject %q must be words separated by dots, without spaces or wildcards", s.NATSSubject)
	}
	if !validHeader(s.NATSIDPrefix + "x") {
		return errors.New("nats_id_prefix must be one line that does not begin with a space")
	}
	return nil
}

func (s *settings) resolveRoutes() error {
	s.Routes = slices.Clone(s.Routes)
	for i := range s.Routes {
		route := &s.Routes[i]
		route.Queue = cmp.Or(route.Queue, s.queue)
		route.MaxAttempts = cmp.Or(route.MaxAttempts, defaultMaxAttempts)
		switch {
		case route.Handler == "" || len(route.Handler) > maxKindBytes || strings.Contains(route.Handler, ":"):
			return fmt.Errorf("route %d needs a handler of 1 to %d bytes, without a colon", i+1, maxKindBytes)
		case !validQueue.MatchString(route.Queue):
			return fmt.Errorf("route %q needs a queue of 1 to 49 of a-z, 0-9 and _", route.Handler)
		case route.MaxAttempts < 0 || route.MaxAttempts > mostAttempts:
			return fmt.Errorf("route %q: max_attempts must be between 1 and %d", route.Handler, mostAttempts)
		case int(int32(route.Priority)) != route.Priority:
			return fmt.Errorf("route %q: priority must be a 32-bit integer", route.Handler)
		case slices.ContainsFunc(s.Routes[:i], func(r Route) bool { return r.Handler == route.Handler }):
			return fmt.Errorf("two routes have the handler %q: list all its types in one", route.Handler)
		}
	}
	return nil
}

// destination names where events go. It is stored, so that two relays that were
// given one name by accident cannot each take a part of the events. Addresses are
// left out: they change, and may hold secrets.
func (s *settings) destination() string {
	if s.nats {
		return "nats:" + s.NATSSubject
	}
	if s.queue == "" {
		return "jobs"
	}
	return "jobs:" + s.queue
}

// matchesAny reports whether text matches one of the patterns, in which * stands for any text.
func matchesAny(patterns []string, text string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, text) })
}

func matches(pattern, text string) bool {
	part, pattern, wild := strings.Cut(pattern, "*")
	if !wild {
		return text == part
	}
	text, found := strings.CutPrefix(text, part)
	for found {
		if part, pattern, wild = strings.Cut(pattern, "*"); !wild {
			return strings.HasSuffix(text, part)
		}
		_, text, found = strings.Cut(text, part)
	}
	return false
}
