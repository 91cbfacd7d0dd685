package outbox

import (
	"context"
	"errors"
	"slices"
	"strings"
)

// Check returns everything in Postgres that would keep the relay from starting. It changes nothing.
// It must not overlap with Run.
func (r *Relay) Check(ctx context.Context) []error {
	l, err := r.openLink(ctx)
	if err != nil {
		return []error{err}
	}
	defer l.close()
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	faults := []error{l.inspect(ctx), newSession(l).source.check(ctx), l.checkInstalled(ctx)}
	if l.table.oid != 0 {
		faults = append(faults, l.checkCapture(ctx))
	}
	return flatten(faults)
}

func flatten(faults []error) (flat []error) {
	for _, fault := range faults {
		if joined, isJoined := fault.(interface{ Unwrap() []error }); isJoined {
			flat = append(flat, flatten(joined.Unwrap())...)
		} else if fault != nil {
			flat = append(flat, fault)
		}
	}
	return flat
}

// withOtherFaults adds what later steps of the start would refuse, so that one round of fixes is enough.
func (r *Relay) withOtherFaults(ctx context.Context, first error) error {
	others := slices.DeleteFunc(r.Check(ctx), func(fault error) bool {
		fix := fault.Error()
		if _, statement, found := strings.Cut(fix, " run "); found {
			fix = statement
		}
		return !errors.As(fault, new(refusal)) || strings.Contains(first.Error(), fix)
	})
	return errors.Join(append([]error{first}, others...)...)
}

// checkInstalled is checkSchema without the installation.
func (l *link) checkInstalled(ctx context.Context) error {
	var absent, usable, creatable bool
	err := l.conn.QueryRow(ctx, `
		SELECT count(*) = 0, coalesce(bool_and(has_schema_privilege(oid, 'USAGE')), true), has_database_privilege(current_database(), 'CREATE')
		FROM pg_namespace WHERE nspname = 'pgherald'`).Scan(&absent, &usable, &creatable)
	switch {
	case err != nil, absent && creatable:
		return err
	case absent:
		return refuse("the schema pgherald is missing: run `pgherald migrate` as the database's owner")
	case !usable:
		return errors.Join(l.refuseUsage(), l.requireSchemaObjects(ctx))
	}
	return errors.Join(l.checkVersion(ctx), l.requireSchemaObjects(ctx))
}

// checkCapture looks for the privileges that it takes to make the relay's publication or trigger, if that is still to do.
func (l *link) checkCapture(ctx context.Context) error {
	var published, triggered, always, owner, mayCreate bool
	err := l.conn.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1), EXISTS (SELECT FROM pg_trigger WHERE tgname = $1 AND tgrelid = c.oid),
		       EXISTS (SELECT FROM pg_trigger WHERE tgname = $1 AND tgrelid = c.oid AND tgenabled = 'A'),
		       pg_has_role(relowner, 'USAGE'), has_database_privilege(current_database(), 'CREATE')
		FROM pg_class c WHERE oid = $2`, objectName(l.settings.Name), l.table.oid).Scan(&published, &triggered, &always, &owner, &mayCreate)
	if err != nil {
		return err
	}
	var faults []error
	polls := l.settings.Mode == modePoll
	if !polls && !published && (!owner || !mayCreate) {
		faults = append(faults, refuse("the role may not create the publication: have the table's owner run %s", l.createPublication()))
	}
	if !triggered && (polls || l.table.partitioned) {
		faults = append(faults, l.require(ctx, l.table.name, "TRIGGER"))
	}
	if !triggered && polls {
		faults = append(faults, l.requireFunction(ctx, "pgherald._relay_capture"))
	}
	if polls && !always && !owner {
		faults = append(faults, refuse("%s", l.ownersStep()))
	}
	if l.settings.Backfill && !published && !triggered {
		faults = append(faults, l.require(ctx, l.table.name, "SELECT"))
	}
	return errors.Join(faults...)
}
