package proxy

import (
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/auth"
)

func TestASlowLoginDoesNotBringOldDefaultsBack(t *testing.T) {
	now, p := time.Now(), &rolePool{}
	p.identity.Store(&auth.Identity{Defaults: "new", Seen: now})
	if p.noteLogin(auth.Identity{Defaults: "old", Seen: now.Add(-time.Second)}); p.identity.Load().Defaults != "new" {
		t.Errorf("the pool has the %s defaults", p.identity.Load().Defaults)
	}
}
