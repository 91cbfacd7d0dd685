package outbox

import (
	"context"
	"fmt"
)

// An UPDATE that moves a row to another partition looks like an insert, in the WAL and to
// an insert trigger. Two more triggers tell the two apart: see pgherald._relay_moves.

func moveTriggers(relay string) []string {
	return []string{"pgherald_update_" + relay, "pgherald_move_" + relay}
}

// moveSetting names the setting in which those triggers keep their state.
func moveSetting(relay string) string { return quoteLiteral("pgherald.move_" + relay) }

// watchMoves creates the triggers. Without them nothing is lost, so what stands in their way is only a warning.
func (l *link) watchMoves(ctx context.Context) error {
	if !l.table.partitioned {
		return nil
	}
	names := moveTriggers(l.settings.Name)
	var current bool
	err := l.conn.QueryRow(ctx, `
		SELECT count(*) = 2 FROM pg_trigger WHERE tgrelid = $1 AND tgname = ANY ($2)
		AND tgargs = convert_to($3, getdatabaseencoding()) || '\x00' || convert_to($4, getdatabaseencoding()) || '\x00' || convert_to($5, 'UTF8') || '\x00'`,
		l.table.oid, names, l.settings.Name, l.settings.IDColumn, l.settings.Mode).Scan(&current)
	if err != nil || current {
		return err
	}
	create := fmt.Sprintf("CREATE OR REPLACE TRIGGER %[1]s BEFORE UPDATE ON %[3]s FOR EACH ROW EXECUTE FUNCTION %[5]s; "+
		"CREATE OR REPLACE TRIGGER %[2]s BEFORE INSERT OR DELETE ON %[3]s FOR EACH ROW WHEN (current_setting(%[4]s, true) <> '') EXECUTE FUNCTION %[5]s",
		names[0], names[1], l.table.name, moveSetting(l.settings.Name),
		fmt.Sprintf("pgherald._relay_moves(%s, %s, %s)", quoteLiteral(l.settings.Name), quoteLiteral(l.settings.IDColumn), quoteLiteral(l.settings.Mode)))
	_, err = l.conn.Exec(ctx, briefLockWait+create)
	if state := sqlState(err); state == insufficientPrivilege || state == lockNotAvailable {
		l.log.Warn("a row that an UPDATE moves to another partition will be relayed again, until the table's owner runs "+create, "error", err)
		return nil
	}
	return err
}
