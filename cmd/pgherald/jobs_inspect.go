package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue"
)

var jobStatuses = []string{"pending", "in_progress", "completed", "failed", "cancelled", "blocked", "suspended"}

type jobsList struct {
	Queue     string `help:"Only this queue."`
	Status    string `help:"Only pending, in_progress, completed, failed or cancelled; or the pending that are blocked or suspended."`
	Kind      string `help:"Only this kind."`
	Key       string `help:"Only this key."`
	UniqueKey string `help:"Only this unique key."`
	Tenant    string `help:"Only this tenant."`
	Before    int64  `placeholder:"ID" help:"Only lower ids, for the next page."`
	Limit     int    `default:"50" min:"1" help:"The most jobs to list."`
}

func (c *jobsList) Run(ctx context.Context, jobs *jobsCommand) error {
	if c.Status != "" && !slices.Contains(jobStatuses, c.Status) {
		return fmt.Errorf("--status must be one of %s, got %q", strings.Join(jobStatuses, ", "), c.Status)
	}
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		found, err := jobqueue.List(ctx, conn, jobqueue.Filter{Queue: c.Queue, Status: c.Status, Kind: c.Kind, Key: c.Key,
			UniqueKey: c.UniqueKey, Tenant: c.Tenant, Before: c.Before, Limit: c.Limit})
		if err != nil {
			return err
		}
		return jobs.printJobs(found)
	})
}

func (c *jobsCommand) printJobs(jobs []jobqueue.Record) error {
	table := [][]any{{"ID", "QUEUE", "KIND", "KEY", "STATUS", "ATTEMPT", "CREATED", "LAST ERROR"}}
	for _, job := range jobs {
		last := ""
		if n := len(job.Errors); n > 0 {
			last, _, _ = strings.Cut(job.Errors[n-1].Error, "\n")
		}
		table = append(table, []any{job.ID, job.Queue, job.Kind, job.Key, job.Status, job.Attempt, job.CreatedAt, fmt.Sprintf("%.80s", last)})
	}
	return c.print(jobs, table...)
}

type jobsShow struct {
	ID int64 `arg:"" help:"As enqueue or list printed it."`
}

func (c *jobsShow) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		job, err := jobqueue.Get(ctx, conn, c.ID)
		if err != nil {
			return err
		}
		steps, err := jobqueue.Steps(ctx, conn, c.ID)
		if err != nil {
			return err
		}
		table := [][]any{
			{"id", job.ID}, {"queue", job.Queue}, {"kind", job.Kind}, {"args", string(job.Args)}, {"key", job.Key},
			{"status", job.Status}, {"attempt", job.Attempt}, {"max attempts", job.MaxAttempts}, {"priority", job.Priority},
			{"created", job.CreatedAt}, {"run at", job.RunAt}, {"started", job.StartedAt}, {"finished", job.FinishedAt},
			{"worker", job.Worker}, {"unique key", job.UniqueKey}, {"after", strings.Trim(fmt.Sprint(job.After), "[]")},
			{"progress", string(job.Progress)}, {"result", string(job.Result)}, {"if failed", job.IfFailed}, {"blocked", job.Blocked},
			{"tenant", job.Tenant}, {"meta", string(job.Meta)}, {"attempts left", job.AttemptsLeft}, {"awaited signal", job.AwaitedSignal},
		}
		for _, step := range steps {
			table = append(table, []any{"step " + step.Name, string(step.Value)})
		}
		for _, failure := range job.Errors {
			table = append(table, []any{fmt.Sprint("error ", failure.Attempt), failure.At})
			for line := range strings.Lines(failure.Error) {
				table = append(table, []any{" ", " " + strings.ReplaceAll(strings.TrimRight(line, "\r\n"), "\t", "    ")})
			}
		}
		return jobs.print(struct {
			jobqueue.Record
			Steps []jobqueue.SavedStep `json:"steps"`
		}{job, steps}, table...)
	})
}

type jobsStats struct{}

type queueRecord struct {
	Queue       string  `json:"queue"`
	Paused      bool    `json:"paused"`
	Pending     int64   `json:"pending"`
	Ready       int64   `json:"ready"`
	InProgress  int64   `json:"in_progress"`
	Failed      int64   `json:"failed"`
	Completed   int64   `json:"completed"`
	Cancelled   int64   `json:"cancelled"`
	OldestReady float64 `json:"oldest_ready_seconds"`
	Waiting     int64   `json:"waiting"`
	Blocked     int64   `json:"blocked"`
	Suspended   int64   `json:"suspended"`
}

func (jobsStats) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		var oldest float64
		if err := conn.QueryRow(ctx, scheduler.OldestTransactionSQL).Scan(&oldest); err != nil {
			return err
		}
		rows, _ := conn.Query(ctx, `SELECT queue, paused, pending, ready, in_progress, failed, completed, cancelled,
			extract(epoch FROM oldest_ready)::float8, waiting, blocked, suspended FROM pgherald.queue_stats()`) // rows carries the error
		queues, err := pgx.CollectRows(rows, pgx.RowToStructByPos[queueRecord])
		if err != nil {
			return err
		}
		age := func(seconds float64) time.Duration { return time.Duration(seconds) * time.Second }
		table := [][]any{{"QUEUE", "PAUSED", "PENDING", "READY", "IN PROGRESS", "FAILED", "COMPLETED", "CANCELLED", "OLDEST READY",
			"WAITING", "BLOCKED", "SUSPENDED"}}
		for _, q := range queues {
			table = append(table, []any{q.Queue, q.Paused, q.Pending, q.Ready, q.InProgress, q.Failed, q.Completed, q.Cancelled, age(q.OldestReady),
				q.Waiting, q.Blocked, q.Suspended})
		}
		table = append(table, nil, []any{"Oldest transaction: " + age(oldest).String()})
		return jobs.print(map[string]any{"queues": queues, "oldest_transaction_seconds": oldest}, table...)
	})
}

func printJobsTable(rows [][]any) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, value := range row {
			cells[i] = jobsCell(value)
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}

// jobsCell quotes text that would break the table or steer the terminal.
func jobsCell(value any) string {
	text := ""
	switch value := value.(type) {
	case time.Time:
		text = value.Format(time.RFC3339)
	case *time.Time:
		if value != nil {
			text = value.Format(time.RFC3339)
		}
	case *string:
		if value != nil {
			text = *value
		}
	default:
		text = fmt.Sprint(value)
	}
	if text == "" {
		return "-"
	}
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}
