package session

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// greetingLife is how long logins are greeted without a look at a backend, whose parameters a reload or a promotion changes.
const greetingLife = 500 * time.Millisecond

// maxGreeting bounds the settings of a greeting that is kept.
const maxGreeting = 1 << 10

// start holds the steps of a login. It checks the settings of the start-up
// packet on a backend, unless the pool has just seen the same ones.
func (s *Session) start() outcome {
	asked, application := askedSettings(s.config.Settings, !s.config.LoginTrigger)
	if s.config.ReadOnly {
		asked = asked.Without("default_transaction_read_only") // its backends have their own
	}
	if err := client.CheckOnLoss(asked); err != nil {
		return s.disconnect(LoginFailed, err)
	}
	claims := claimsOf(s.config.Settings, s.config.User)
	if o := s.awaitTypes(); o != done {
		return o
	}
	g, known := s.config.Pool.Greetings.Get(asked)
	// The clients of a pool that is busy notice a change, and then there is no greeting.
	known = known && (time.Since(g.Made) < greetingLife || s.host.Exhausted())
	switch {
	case s.config.LoginTrigger:
		if o := s.runLoginTrigger(asked); o != done {
			return o
		}
		g = client.Greeting{Parameters: s.backend.Parameters()}
	case !known || len(claims) > 0 || s.backend != nil || s.config.KeepBackend:
		if o := s.tryStartup(asked, claims); o != done {
			return o
		}
		g = client.Greeting{Settings: s.client.Settings.Current(), Parameters: s.backend.Parameters(), Made: time.Now()}
		if len(asked.Key()) <= maxGreeting {
			s.config.Pool.Greetings.Put(asked, g)
		}
		fallthrough
	default:
		for name, value := range application.All() {
			g.Settings, g.Parameters = g.Settings.With(name, value), g.Parameters.With(name, value)
		}
		s.client.Settings.Start(s.config.User, g.Settings)
		s.tx.Detach()
	}
	s.welcome(g.Parameters)
	s.config.Settings = nil
	if s.config.LoginTrigger {
		s.Out.Append(s.backend.Login().Notices)
	}
	return done
}

// awaitTypes is the step after which the catalog knows of each change to a type that was committed before the
// login. On Postgres a new client's functions see them all. A backend in session mode is chosen by them now.
func (s *Session) awaitTypes() outcome {
	switch view := s.client.Catalog(); {
	case s.typesAwaited:
		return done
	case view.State == catalog.Resting && s.config.KeepBackend:
		s.host.AwaitCatalog()
	case view.State != catalog.Resting && view.DeclaresTypes:
		s.host.AwaitTypes()
	default:
		return done
	}
	s.typesAwaited = true
	return s.await(forCatalog)
}

func (s *Session) stay() backend.Stay {
	if s.config.KeepBackend {
		return backend.Session
	}
	return backend.Visit
}

func (s *Session) welcome(parameters settings.Set) {
	s.report(parameters)
	processID, secret := s.host.Welcome()
	s.client.Welcome(processID)
	s.send('K', string(binary.BigEndian.AppendUint32(nil, processID)), string(secret))
}

// refuseLogin ends a login that has got no backend. A trigger raises its error only after Postgres has greeted the client.
func (s *Session) refuseLogin(err error) {
	var late interface {
		Greeting() (parameters map[string]string, notices []byte)
	}
	if s.config.LoginTrigger && errors.As(err, &late) {
		parameters, notices := late.Greeting()
		greeting := settings.Of(parameters)
		_, application := askedSettings(s.config.Settings, true)
		for name, value := range application.All() {
			greeting = greeting.With(name, value)
		}
		s.welcome(greeting)
		s.Out.Append(notices)
	}
	s.disconnect(LoginFailed, err)
}

// tryStartup holds the steps that apply the settings to a backend, and read back what Postgres makes of them.
func (s *Session) tryStartup(asked settings.Set, claims []string) outcome {
	if !s.tx.Begun() {
		s.client.Settings.Start(s.config.User, asked)
	}
	if o := s.acquire(Want{Client: s.client.Profile(s.stay(), nil)}); o != done {
		return o
	}
	if o := s.drain(); o != done {
		return o
	}
	if b := s.backend; !s.tx.Begun() {
		s.guard()
		s.tx.Begin()
		s.client.Settings.MayChangeAny()
		s.checkClaims(claims)
		b.Sync()
		return s.drain()
	}
	return s.readBack()
}

// runLoginTrigger holds the steps that open a backend for this client, and make what the trigger has left on it the client's.
func (s *Session) runLoginTrigger(asked settings.Set) outcome {
	if o := s.acquire(Want{Fresh: true}); o != done {
		return o
	}
	if !s.tx.Begun() {
		s.tx.Begin()
		s.client.Settings.Start(s.config.User, asked)
		s.client.Inherit() // with its settings, until the read-back shows that it lacks them: what the trigger has set overrides them
		s.host.AwaitCatalog()
		s.client.Expect(&sqlscan.Result{Effects: sqlscan.AnyCode})
		return s.await(forCatalog)
	}
	if o := s.drain(); o != done {
		return o
	}
	if found := s.client.Catalog().Functions[catalog.LoginTrigger]; found != nil && !s.tx.Retried() {
		s.client.Expect(found)
	}
	return s.readBack()
}

// claimsOf returns the start-up settings that need a membership, which may have been revoked since the last login.
func claimsOf(list []settings.Pair, user string) (statements []string) {
	for _, p := range list {
		if name := pgtext.Fold(p.Name); name == settings.Role || name == settings.Authorization && p.Value != user {
			statements = append(statements, "SET LOCAL SESSION AUTHORIZATION DEFAULT", settings.Statement(name, p.Value, true))
		}
	}
	return statements
}

// checkClaims refuses them as Postgres would, although a session_authorization then has no effect.
func (s *Session) checkClaims(claims []string) {
	if len(claims) > 0 {
		s.ask(append(settings.Unhindered(s.backend.Parameters()), claims...), func(_ [][]string, err error) {
			if err != nil {
				s.disconnect(LoginFailed, err)
			}
		})
	}
}

// askedSettings can set apart an application_name that Postgres would take as
// it is: it often differs from client to client, and needs no check.
func askedSettings(list []settings.Pair, setApart bool) (asked, application settings.Set) {
	values := map[string]string{}
	for _, p := range list {
		name := pgtext.Fold(p.Name)
		if earlier, twice := values[name]; twice && name == "datestyle" {
			p.Value = settings.OverlayDateStyle(earlier, p.Value)
		}
		values[name] = p.Value
	}
	// Postgres overrides these as the session starts.
	for _, name := range []string{settings.Authorization, "transaction_isolation", "transaction_read_only", "transaction_deferrable"} {
		delete(values, name)
	}
	name, found := values["application_name"]
	unprintable := slices.ContainsFunc([]byte(name), func(c byte) bool { return c < ' ' || c > '~' })
	if found && setApart && !unprintable && len(name) <= pgtext.MaxName {
		application = application.With("application_name", strings.Clone(name))
		delete(values, "application_name")
	}
	return settings.Of(values), application
}
