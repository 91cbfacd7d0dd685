package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/jobqueue"
)

type jobsLimit struct {
	Queue      string        `arg:"" help:"Its limits are replaced. Without --max-running and --rate they are removed."`
	MaxRunning int32         `help:"The most jobs that may run at once."`
	Rate       int32         `help:"The most attempts that may start within --per."`
	Per        time.Duration `default:"1s" help:"The period of --rate."`
	EachTenant bool          `xor:"whose" help:"Limit each tenant of the queue, not the queue as a whole."`
	Tenant     *string       `xor:"whose" help:"Limit this tenant, in place of --each-tenant."`
}

func (c *jobsLimit) Run(ctx context.Context, jobs *jobsCommand) error {
	if c.Tenant != nil && *c.Tenant == "" {
		return errors.New("--tenant must not be empty")
	}
	limits := jobqueue.Limits{MaxRunning: int(c.MaxRunning), Rate: int(c.Rate), Per: c.Per}
	return jobs.with(ctx, func(conn *pgx.Conn) (err error) {
		switch {
		case c.EachTenant:
			err = jobqueue.LimitTenants(ctx, conn, c.Queue, limits)
		case c.Tenant != nil:
			err = jobqueue.LimitTenant(ctx, conn, c.Queue, *c.Tenant, limits)
		default:
			err = jobqueue.LimitQueue(ctx, conn, c.Queue, limits)
		}
		if err != nil {
			return err
		}
		return jobs.printLimits(ctx, conn)
	})
}

type jobsLimits struct{}

func (jobsLimits) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.with(ctx, func(conn *pgx.Conn) error { return jobs.printLimits(ctx, conn) })
}

// limitsRecord is a part of what limits and tenants print.
type limitsRecord struct {
	MaxRunning *int     `json:"max_running"`
	Rate       *int     `json:"rate"`
	Per        *float64 `json:"per_seconds"`
}

func (l limitsRecord) cells() []any {
	cells := []any{"", ""}
	if l.MaxRunning != nil {
		cells[0] = *l.MaxRunning
	}
	if l.Rate != nil {
		cells[1] = fmt.Sprintf("%d per %s", *l.Rate, time.Duration(*l.Per*float64(time.Second)))
	}
	return cells
}

func (c *jobsCommand) printLimits(ctx context.Context, conn *pgx.Conn) error {
	type record struct {
		Queue string `json:"queue"`
		limitsRecord
		EachTenant bool    `json:"each_tenant,omitempty"`
		Tenant     *string `json:"tenant,omitempty"`
	}
	rows, _ := conn.Query(ctx, `
		SELECT queue, max_running, rate, extract(epoch FROM per)::float8, each_tenant, tenant FROM (
			SELECT queue, max_running, rate, per, false AS each_tenant, NULL AS tenant FROM pgherald.limits
			UNION ALL
			SELECT queue, max_running, rate, per, tenant IS NULL, tenant FROM pgherald.tenant_limits) every
		ORDER BY queue, tenant NULLS FIRST, each_tenant`) // rows carries the error
	all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[record])
	if err != nil {
		return err
	}
	table := [][]any{{"QUEUE", "MAX RUNNING", "RATE", "TENANT"}}
	for _, r := range all {
		var whose any = r.Tenant
		if r.EachTenant {
			whose = "(each)"
		}
		table = append(table, append(append([]any{r.Queue}, r.cells()...), whose))
	}
	return c.print(all, table...)
}

type jobsTenants struct {
	Queue string `arg:"" help:"The queue whose tenants to list."`
	Limit int32  `default:"50" min:"1" help:"The most tenants to list."`
}

func (c *jobsTenants) Run(ctx context.Context, jobs *jobsCommand) error {
	type record struct {
		Tenant     string  `json:"tenant"`
		Pending    int64   `json:"pending"`
		InProgress int64   `json:"in_progress"`
		HeldBy     *string `json:"held_by"`
		limitsRecord
	}
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, `SELECT tenant, pending, in_progress, held_by, max_running, rate, extract(epoch FROM per)::float8
			FROM pgherald.tenant_stats($1, $2)`, c.Queue, c.Limit) // rows carries the error
		all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[record])
		if err != nil {
			return err
		}
		table := [][]any{{"TENANT", "PENDING", "IN PROGRESS", "HELD BY", "MAX RUNNING", "RATE"}}
		for _, r := range all {
			table = append(table, append([]any{r.Tenant, r.Pending, r.InProgress, r.HeldBy}, r.cells()...))
		}
		return jobs.print(all, table...)
	})
}
