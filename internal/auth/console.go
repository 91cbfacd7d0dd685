package auth

import (
	"context"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/upstream"
)

const (
	// consolePatience is how long Postgres may delay a login to the console that could do without it.
	consolePatience = 2 * time.Second
	maxRemembered   = 10000
)

// remembered is what a role's last login showed.
type remembered struct {
	entry    entry
	password upstream.Secret // one that Postgres itself accepted, or nothing
}

// memory lets admins into the console while Postgres cannot be asked. It serves no other login.
type memory struct {
	mu    sync.Mutex
	roles map[string]remembered
}

func (m *memory) recall(user string) (last remembered, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	last, known = m.roles[user]
	return last, known
}

func (m *memory) keep(user string, last remembered) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, known := m.roles[user]; known || len(m.roles) < maxRemembered {
		m.roles[user] = last
	}
}

// revise takes a newer look-up, so that what has been revoked since the login stays revoked.
func (m *memory) revise(user string, newer entry, hasPassword bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last, known := m.roles[user]; known {
		if !hasPassword {
			newer.password = last.entry.password
		}
		m.roles[user] = remembered{newer, last.password}
	}
}

// forget drops a password that Postgres has refused, if it is the one remembered.
func (m *memory) forget(user string, refused upstream.Secret) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.roles[user].password == refused {
		delete(m.roles, user)
	}
}

func (m *memory) clear() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.roles = map[string]remembered{}
}

// lookUp sets l.entry. A user of the console need not be a role if the user
// file has it, and need not wait for Postgres if it is known from there or from before.
func (l *login) lookUp(ctx context.Context, query string) (err error) {
	var last remembered
	var known, listed bool
	if l.database == consoleDatabase {
		last, known = l.memory.recall(l.user)
		listed = l.rules.users.find(l.user) != nil
	}
	if known || listed {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, consolePatience)
		defer cancel()
	}
	l.question, l.generation = question{user: l.user, database: l.database, query: query}, l.upstream.Generation()
	if l.entry, l.trusting = l.recent.recall(l.question, l.generation, l.rules.cacheTTL); l.trusting {
		return nil
	}
	l.entry, err = outlast(ctx, l, func() (entry, error) { return l.catalog.lookUp(ctx, l.question) })
	switch {
	case err == nil:
		l.memory.revise(l.user, l.entry, query != "")
	case known || listed:
		l.entry, err = last.entry, nil
		l.entry.database = "open"
		if query == "" {
			l.entry.password = ""
		}
	}
	if listed && l.entry.role == roleMissing {
		l.entry = entry{role: "open", database: "open"}
	}
	return err
}
