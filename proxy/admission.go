package proxy

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"unique"

	"github.com/pgherald/pgherald/internal/auth"
)

// maxStamps has room for the stamps of one reload: the postmaster and each look-up connection have their own.
const maxStamps = 4

// admission remembers under which loads of its configuration Postgres has let a pool's role in.
type admission struct {
	mu     sync.Mutex
	stamps []string // values of auth.Identity.ConfigStamp, the newest last
}

func (a *admission) has(stamp string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Contains(a.stamps, stamp)
}

func (a *admission) add(stamp string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.stamps, stamp) {
		a.stamps = append(a.stamps[max(0, len(a.stamps)+1-maxStamps):], stamp)
	}
}

// enterPool makes a client of a login that has authenticated.
func (l *login) enterPool(ctx context.Context, proof auth.Identity) error {
	l.role, l.proof = proof.Role, unique.Make(proof.Proof)
	p := l.cluster.join(&l.identity, proof)
	if err := p.checkRules(ctx, proof); err != nil {
		p.Leave()
		return err
	}
	return l.becomeClient(p)
}

// checkRules keeps a new client from getting in on backends that are older than Postgres's pg_hba.conf.
func (p *rolePool) checkRules(ctx context.Context, proof auth.Identity) error {
	if p.admission.has(proof.ConfigStamp) || len(p.Conns()) == 0 { // without a backend, the login must open one
		return nil
	}
	secret := cmp.Or(proof.Secret, p.identity.Load().Secret)
	if err := p.database.cluster.Auth.TryLogin(ctx, p.user, p.database.name, secret); err != nil {
		return err
	}
	p.admission.add(proof.ConfigStamp)
	p.Retry() // the old rules may have refused it a backend
	return nil
}
