package auth

import (
	"fmt"
	"os"
	"os/user"
	"strconv"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/wire"
)

// OwnAccount is the console's name for the account that runs pgherald. Postgres lets no role have it.
const OwnAccount = "pg_own_account"

// isOwnAccount recognises the account that runs pgherald at the console, under a name of the console, as PgBouncer does.
// That account can already read the settings and signal the process.
func (l *login) isOwnAccount() bool {
	named := l.user == consoleDatabase || l.user == l.rules.consoleAlias
	if !l.console || !named || l.conn.LocalAddr().Network() != "unix" {
		return false
	}
	uid, err := peerUID(l.conn)
	return err == nil && uid == os.Geteuid()
}

func (l *login) admitOwnAccount() (Identity, error) {
	return Identity{ConsoleUser: OwnAccount}, l.request(handshake.AuthOK, "")
}

// checkPeer requires that the account at the other end of the Unix socket has the role's name.
func (l *login) checkPeer() error {
	refusal := wire.Errorf("28000", `Peer authentication failed for user "%s"`, l.user)
	uid, err := peerUID(l.conn)
	if err != nil {
		return fmt.Errorf("%w: %w", refusal, err)
	}
	account, err := user.LookupId(strconv.Itoa(uid))
	if err != nil {
		return fmt.Errorf("%w: %w", refusal, err)
	}
	if account.Username != l.user {
		return fmt.Errorf("%w: the client's account is %q", refusal, account.Username)
	}
	return nil
}
