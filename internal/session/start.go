package session

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// greeting is what start-up settings come to on Postgres.
type greeting struct {
	settings   *pairs // in the form in which they are read back
	parameters *pairs
}

// start checks the settings of the start-up packet on a backend, unless the
// pool has seen the same ones, and completes the login.
func (s *Session) start() {
	asked, application, hasApplication := s.askedSettings()
	if err := checkOnLoss(asked); err != nil {
		s.disconnect(LoginFailed, err)
		return
	}
	g, claims := s.config.Pool.greeting(asked.key()), s.claims()
	if g == nil || len(claims) > 0 || s.backend != nil || s.config.KeepBackend {
		if !s.probed {
			s.startup, s.settings = asked, asked
			s.effects = sqlscan.SetsBuiltin
		}
		if !s.acquire() || !s.drain() || !s.applySettings(nil) || !s.checkClaims(claims) || !s.readState() {
			return
		}
		g = &greeting{s.settings, s.backend.parameters}
		s.config.Pool.setGreeting(asked.key(), g)
	}
	if hasApplication {
		g = &greeting{g.settings.with("application_name", application), g.parameters.with("application_name", application)}
	}
	s.startup, s.settings, s.config.Settings = g.settings, g.settings, nil
	s.sendParameters(g.parameters)

	var secret []byte
	s.processID, secret = s.host.Welcome()
	s.send('K', string(binary.BigEndian.AppendUint32(nil, s.processID)), string(secret))
	s.phase = settling
	s.settle()
}

// claims returns the start-up settings that need a membership, which may have been revoked since the last login.
func (s *Session) claims() (statements []string) {
	for _, p := range s.config.Settings {
		if name := sqlscan.Fold(p.Name); name == role || name == authorization && p.Value != s.config.User {
			statements = append(statements, "SET LOCAL SESSION AUTHORIZATION DEFAULT", setSQL(Pair{name, p.Value}, true))
		}
	}
	return statements
}

// checkClaims is the step that refuses them as Postgres would, although a session_authorization then has no effect.
func (s *Session) checkClaims(claims []string) bool {
	if len(claims) == 0 || s.claimsChecked {
		return true
	}
	s.claimsChecked = true
	s.askQuietly(strings.Join(claims, ";"), func(_ [][]string, err error) {
		if err != nil {
			s.disconnect(LoginFailed, err)
		}
	})
	return false
}

// askedSettings sets apart an application_name that Postgres would take as it
// is: it often differs from client to client, and needs no check.
func (s *Session) askedSettings() (asked *pairs, application string, hasApplication bool) {
	values := map[string]string{}
	for _, p := range s.config.Settings {
		values[sqlscan.Fold(p.Name)] = p.Value
	}
	// Postgres overrides these as the session starts.
	for _, name := range []string{authorization, "transaction_isolation", "transaction_read_only", "transaction_deferrable"} {
		delete(values, name)
	}
	application, hasApplication = values["application_name"]
	unprintable := slices.ContainsFunc([]byte(application), func(c byte) bool { return c < ' ' || c > '~' })
	if hasApplication = hasApplication && !unprintable && len(application) <= maxName; hasApplication {
		delete(values, "application_name")
	}
	return pairsOf(values), strings.Clone(application), hasApplication
}
