package auth

import (
	"context"

	"github.com/pgherald/pgherald/internal/upstream"
)

// Proof is the password that a client has proved. It is zero for one that needed none. Proofs compare with ==.
type Proof struct {
	secret upstream.Secret
	stored upstream.Secret // the verifier or hash that it was checked against, unless Postgres checked it
}

// TryLogin logs in to Postgres and out again, to learn what pg_hba.conf and the password check say now.
func (a *Authenticator) TryLogin(ctx context.Context, user, database string, secret upstream.Secret) error {
	_, err := a.checks.do(ctx, passwordCheck{user: user, database: database, secret: secret})
	return err
}

// IsRevoked reports whether a password that once let a client in would now be refused.
func (a *Authenticator) IsRevoked(ctx context.Context, user, database string, proof Proof) (bool, error) {
	asked, err := a.checks.do(ctx, passwordCheck{user: user, database: database, secret: proof.secret})
	switch {
	case upstream.IsRefusal(err):
		return true, nil
	case err != nil || asked || proof.stored == upstream.Secret{}:
		return false, err
	}
	// Postgres trusts the proxy's address, so only the verifier can tell.
	uncached := *a.rules.Load()
	uncached.cacheTTL = 0
	l := login{Authenticator: a, rules: &uncached, user: user, database: database}
	_, doom, err := l.findCredential(ctx)
	return err == nil && (doom != "" || l.stored != proof.stored), err
}
