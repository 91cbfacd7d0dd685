package main

import (
	"cmp"
	"errors"
	"net/url"
	"regexp"
	"slices"

	"github.com/pgherald/pgherald/cmd/internal/config"
)

// settingsInForce is replaced whole by a reload.
type settingsInForce struct {
	*serveCommand // of which only the fields tagged reload are in force
	list          []config.Setting
}

// reload reads the file and the certificates again. It applies everything or
// nothing, and returns the changed keys that take effect only at a restart.
func (s *server) reload() (needRestart []string, err error) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	if needRestart, err = s.applyFreshSettings(); err != nil {
		s.log.Error("reload failed; the old settings stay", "error", err)
		return nil, err
	}
	if len(needRestart) > 0 {
		s.log.Warn("some changes take effect only at a restart", "keys", needRestart)
	}
	s.reviveRelays()
	s.log.Info("reloaded")
	return needRestart, nil
}

func (s *server) applyFreshSettings() (needRestart []string, err error) {
	invoked, err := parse(s.args)
	if err != nil {
		return nil, err
	}
	c := invoked.serverSettings()
	settings, err := c.proxySettings()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(c.checkTrust(s.ports.clientAddrs), c.checkHTTPAdmin(), s.fixed.checkGuard(c.Auth)); err != nil {
		return nil, err
	}
	eventsAccess, err := c.eventsAccess(s.log)
	if err != nil {
		return nil, err
	}
	moveUpstream, err := s.upstream.Reload(c.Upstream)
	if err = cmp.Or(err, settings.Check()); err != nil {
		return nil, err
	}
	// The user file is the last thing that can be wrong.
	if err := s.auth.Reload(c.authConfig(s.upstream, s.log)); err != nil {
		return nil, err
	}
	if err := s.proxy.Reload(settings); err != nil {
		return nil, err
	}
	s.upstream.SetPasswordCommand(c.UpstreamPasswordCommand)
	moveUpstream()
	s.eventsAccess.Store(eventsAccess)
	s.router.SetLimits(int(c.MaxClientLag), int(c.MaxTotalLag))
	invoked.applyLogLevel()
	list, needRestart := config.Merge(s.current.Load().list, config.Settings(invoked.parsed))
	s.current.Store(&settingsInForce{c, list})
	return needRestart, nil
}

var urlWithUser = regexp.MustCompile(`://.*@`)

// shownSettings are the settings in force without their secrets.
func (s *server) shownSettings() []config.Setting {
	list := slices.Clone(s.current.Load().list)
	for i, setting := range list {
		switch {
		case setting.Key == "upstream":
			list[i].Value = (&url.URL{Scheme: "postgres", User: url.User(s.upstream.ServiceRole()), Host: s.upstream.Primary(), Path: s.upstream.ServiceDatabase()}).String()
		case setting.Secret && setting.Value != "", urlWithUser.MatchString(setting.Value):
			list[i].Value = "********"
		}
	}
	return list
}
