package admin

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/internal/report"
	"github.com/pgherald/pgherald/wire"
)

// statement is a command ready to run. The zero value is the empty query.
type statement struct {
	tag     string
	columns []column // nil if it returns no rows
	steers  bool     // it is for administrators only
	// byCluster rows end with their cluster's name, if there are several.
	byCluster bool
	run       func(context.Context, *session) ([][]any, error)
}

// parse returns at least one statement.
func (c *Console) parse(text string) ([]statement, error) {
	all, err := split(text)
	if err != nil {
		return nil, err
	}
	statements := make([]statement, max(1, len(all)))
	for i, words := range all {
		if statements[i], err = lookUp(strings.ToUpper(words[0]), words[1:]); err != nil {
			return nil, err
		}
		if statements[i].byCluster && len(c.Clusters) > 1 {
			statements[i].columns = slices.Concat(statements[i].columns, columns("cluster"))
		}
	}
	return statements, nil
}

func lookUp(verb string, args []string) (statement, error) {
	action := func(do func(context.Context, *session) error) (statement, error) {
		return statement{tag: verb, run: func(ctx context.Context, s *session) ([][]any, error) { return nil, do(ctx, s) }}, nil
	}
	steering := func(do func(context.Context, *session) error) (statement, error) {
		command, err := action(func(ctx context.Context, s *session) error {
			s.console.Log.Info("admin command", "command", verb, "argument", strings.Join(args, " "), "user", s.user)
			return do(ctx, s)
		})
		command.steers = true
		return command, err
	}
	switch verb {
	case "SHOW":
		what := strings.ToUpper(strings.Join(args, " "))
		if what == "HELP" {
			return show(columns("command"), help), nil
		}
		if view, exists := views[what]; exists {
			return view, nil
		}
	case "PAUSE", "RESUME", "RECONNECT", "KILL", "DISABLE", "ENABLE":
		// An empty name must not come to mean every database.
		if len(args) == 0 && !strings.HasSuffix(verb, "ABLE") || len(args) == 1 && args[0] != "" {
			return steering(func(ctx context.Context, s *session) error { return s.steer(ctx, verb, strings.Join(args, "")) })
		}
	case "KILL_CLIENT":
		if id, err := strconv.ParseUint(strings.Join(args, " "), 10, 32); err == nil {
			return steering(func(_ context.Context, s *session) error {
				if !s.console.proxy().KillClient(uint32(id)) {
					return wire.Errorf("42704", "no client has the id %d; SHOW CLIENTS lists them", id)
				}
				return nil
			})
		}
	case "SHUTDOWN":
		if how := Shutdown(strings.ToUpper(strings.Join(args, " "))); slices.Contains([]Shutdown{Immediately, WaitForServers, WaitForClients}, how) {
			return steering(func(_ context.Context, s *session) error { s.console.Shutdown(how); return nil })
		}
	case "RELOAD":
		if len(args) == 0 {
			return steering(func(_ context.Context, s *session) error { return s.reload() })
		}
	// The rest is what drivers send by themselves.
	case "BEGIN":
		return action(func(_ context.Context, s *session) error { s.transaction = 'T'; return nil })
	case "COMMIT", "ROLLBACK":
		return action(func(_ context.Context, s *session) error { s.transaction = 'I'; return nil })
	case "SET":
		return action(func(_ context.Context, s *session) error { return s.set(strings.Join(args, " ")) })
	case "DEALLOCATE":
		if len(args) == 1 {
			return action(func(_ context.Context, s *session) error {
				maps.DeleteFunc(s.statements, func(name string, _ statement) bool { return name == args[0] || strings.EqualFold(args[0], "ALL") })
				return nil
			})
		}
	}
	err := wire.Errorf("42601", "the admin console does not know the command %.100q", strings.Join(append([]string{verb}, args...), " "))
	err.Hint = "SHOW HELP lists the commands."
	return statement{}, err
}

func help(context.Context, *session) (rows [][]any, _ error) {
	for _, name := range slices.Sorted(maps.Keys(views)) {
		rows = append(rows, []any{"SHOW " + name})
	}
	for _, command := range []string{
		"PAUSE [database]", "RESUME [database]", "RECONNECT [database]", "KILL [database]", "KILL_CLIENT id",
		"DISABLE database", "ENABLE database", "RELOAD", "SHUTDOWN [WAIT_FOR_SERVERS | WAIT_FOR_CLIENTS]",
	} {
		rows = append(rows, []any{command})
	}
	return rows, nil
}

// steer acts on the pools of a database, or of all if it is "".
func (s *session) steer(ctx context.Context, verb, database string) error {
	proxy := s.console.proxy()
	if database != "" && !slices.ContainsFunc(proxy.Report().Names, func(known report.Name) bool { return known.Name == database }) {
		s.warn("database %q has no pool at present; names are case-sensitive", database)
	}
	switch verb {
	case "RESUME":
		proxy.Resume(database)
	case "KILL":
		proxy.Kill(database)
	case "DISABLE":
		proxy.Disable(database)
	case "ENABLE":
		proxy.Enable(database)
	case "RECONNECT":
		proxy.Reconnect(database)
	case "PAUSE":
		if err := proxy.Pause(ctx, database); err != nil {
			canceled := wire.Errorf("57014", "canceling PAUSE while backends are still in use")
			canceled.Hint = "New transactions go on waiting until RESUME."
			return canceled
		}
	}
	return nil
}

// set does nothing for a driver's settings. One of the pooler's, which PgBouncer would change, must not seem to have been changed.
func (s *session) set(assignment string) error {
	key := strings.ToLower(assignment[:strings.IndexAny(assignment+" ", " =")])
	for _, setting := range s.console.Settings() {
		if key == setting.Key || key != "" && key == pgBouncersKeys[setting.Key] {
			refusal := wire.Errorf("55P02", "the admin console cannot change %s", key)
			refusal.Hint = "Change " + setting.Key + " in the configuration file, and run RELOAD."
			return refusal
		}
	}
	return nil
}

func (s *session) reload() error {
	needRestart, err := s.console.Reload()
	if err != nil {
		failed := wire.Errorf("F0000", "%v", err)
		failed.Detail = "The old settings stay in force."
		return failed
	}
	if len(needRestart) > 0 {
		s.warn("these changes take effect only at a restart: %s", strings.Join(needRestart, ", "))
	}
	return nil
}

func (s *session) warn(format string, args ...any) {
	s.out = wire.AppendError(s.out, "WARNING", wire.Errorf("01000", format, args...))
}
