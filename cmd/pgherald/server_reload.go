package main

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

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
	for _, c := range s.clusters {
		c.reviveRelays()
	}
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
	changes, err := s.prepareClusters(c)
	if err != nil {
		return nil, err
	}
	// The proxy's settings are the last thing that can be wrong.
	if err := s.proxy.Reload(settings); err != nil {
		return nil, err
	}
	for _, apply := range changes {
		apply()
	}
	s.eventsAccess.Store(eventsAccess)
	invoked.applyLogLevel()
	list, needRestart := config.Merge(s.current.Load().list, config.Settings(invoked.parsed))
	s.current.Store(&settingsInForce{c, list})
	return needRestart, nil
}

func (s *server) prepareClusters(fresh *serveCommand) (changes []func(), err error) {
	tables, err := fresh.allClusters()
	if err != nil {
		return nil, err
	}
	if running := s.fixed.Clusters.names(); !slices.Equal(tables.names(), running) {
		return nil, fmt.Errorf("adding or removing a cluster needs a restart; this process has: %s", strings.Join(running, ", "))
	}
	for _, c := range s.clusters {
		apply, err := c.prepareReload(fresh, tables[c.name])
		if err != nil {
			return nil, inCluster(c.name, err)
		}
		changes = append(changes, apply)
	}
	return changes, nil
}

var urlWithUser = regexp.MustCompile(`://.*@`)

// shownSettings are the settings in force without their secrets.
func (s *server) shownSettings() []config.Setting {
	list := slices.Clone(s.current.Load().list)
	upstreams := map[string]*cluster{"upstream": s.clusters[0]}
	for _, c := range s.clusters[1:] {
		upstreams["clusters."+c.name+".upstream"] = c
	}
	for i, setting := range list {
		switch {
		case upstreams[setting.Key] != nil:
			list[i].Value = upstreams[setting.Key].shownUpstream()
		case setting.Secret && setting.Value != "", urlWithUser.MatchString(setting.Value):
			list[i].Value = "********"
		}
	}
	return list
}

func (c *cluster) shownUpstream() string {
	shown := url.URL{Scheme: "postgres", User: url.User(c.upstream.ServiceRole()), Host: c.upstream.Primary(), Path: c.upstream.ServiceDatabase()}
	return shown.String()
}
