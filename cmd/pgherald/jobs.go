package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/textfile"
	"github.com/pgherald/pgherald/jobqueue"
)

func init() {
	subcommands = append(subcommands, kong.DynamicCommand("jobs", "Enqueue, inspect and manage jobs.", "", &jobsCommand{}))
}

type jobsCommand struct {
	Upstream string `required:"" secret:"" placeholder:"DSN" help:"The database that has the jobs."`
	JSON     bool   `name:"json" help:"Print JSON."`

	Enqueue jobsEnqueue `cmd:"" help:"Add a job and print its id."`
	List    jobsList    `cmd:"" help:"List jobs, newest first."`
	Show    jobsShow    `cmd:"" help:"Show a job with its arguments, steps and errors."`
	Retry   jobsRetry   `cmd:"" help:"Run failed, cancelled or delayed jobs now."`
	Cancel  jobsCancel  `cmd:"" help:"Cancel unfinished jobs."`
	Delete  jobsDelete  `cmd:"" help:"Delete jobs that are not running."`
	Limit   jobsLimit   `cmd:"" help:"Set or remove the limits of a queue or its tenants, which hold across all workers."`
	Limits  jobsLimits  `cmd:"" help:"List the limits of all queues."`
	Tenants jobsTenants `cmd:"" help:"List a queue's tenants, those with the most jobs first."`
	Signal  jobsSignal  `cmd:"" help:"Send a signal to the jobs that await it."`
	Pause   jobsPause   `cmd:"" help:"Stop claims from a queue."`
	Resume  jobsResume  `cmd:"" help:"Allow claims from a paused queue."`
	Stats   jobsStats   `cmd:"" help:"Count the jobs of each queue."`
}

// with runs a subcommand on a database that has the schema.
func (c *jobsCommand) with(ctx context.Context, run func(*pgx.Conn) error) error {
	conn, err := connectJobDatabase(ctx, c.Upstream)
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	if err := jobqueue.CheckSchema(ctx, conn); err != nil {
		return fmt.Errorf("database %q: %w", cmp.Or(conn.Config().Database, conn.Config().User), err)
	}
	return run(conn)
}

// print writes value as JSON if that was asked for, and otherwise the rows as a table.
func (c *jobsCommand) print(value any, rows ...[]any) error {
	if !c.JSON {
		return printJobsTable(rows)
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

type jobsEnqueue struct {
	Queue string `arg:"" help:"1 to 49 characters of a-z, 0-9 and _."`
	Kind  string `arg:"" help:"Selects the handler."`
	Args  string `arg:"" default:"{}" help:"JSON, or - to read it from standard input."`

	Key         string        `help:"Jobs of one key run one at a time, in order."`
	Priority    int32         `help:"Smaller first."`
	Delay       time.Duration `xor:"start" help:"Start no sooner than this from now."`
	RunAt       time.Time     `xor:"start" placeholder:"TIME" help:"Start no sooner than this, given as 2030-01-02T15:04:05Z."`
	MaxAttempts int32         `default:"10" min:"1" help:"Attempts before the job counts as failed."`
	DedupeKey   string        `help:"A repeat within the dedupe window prints the first job's id."`
	UniqueKey   string        `help:"If a pending job of the queue has this, print its id and add none."`
	OnDuplicate string        `enum:"keep,replace,debounce" default:"keep" help:"That job is kept, gets these arguments (replace), or these and this start (debounce)."`
	After       []int64       `placeholder:"ID" help:"Start once all of these jobs have completed."`
	IfFailed    string        `enum:"wait,cancel,run" default:"wait" help:"If one of those fails, this job waits for its retry, is cancelled, or runs."`
	Tenant      string        `help:"Whose job it is. Tenants take turns."`
	Meta        string        `placeholder:"JSON" help:"An object for middleware."`
}

// maxArgsInput leaves room for white space around the most that the schema accepts.
const maxArgsInput = 16 << 20

// readJSON checks an argument, which is read from standard input if it is "-".
func readJSON(name, argument string) (value json.RawMessage, err error) {
	value = []byte(argument)
	if argument == "-" {
		value, err = io.ReadAll(io.LimitReader(textfile.Decode(os.Stdin), maxArgsInput+1))
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", name, err)
		}
	}
	if len(value) > maxArgsInput {
		return nil, fmt.Errorf("%s must be at most 1048576 bytes of JSON", name)
	}
	if err := json.Unmarshal(value, new(json.RawMessage)); err != nil {
		return nil, fmt.Errorf("%s must be JSON: %w", name, err)
	}
	return value, nil
}

// meta keeps each value's text, so that no number is rounded.
func (c *jobsEnqueue) meta() (jobqueue.Meta, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal([]byte(cmp.Or(c.Meta, "{}")), &fields); err != nil {
		return nil, fmt.Errorf("--meta must be a JSON object: %w", err)
	}
	meta := jobqueue.Meta{}
	for name, value := range fields {
		meta[name] = value
	}
	return meta, nil
}

func (c *jobsEnqueue) Run(ctx context.Context, jobs *jobsCommand) error {
	args, err := readJSON("args", c.Args)
	if err != nil {
		return err
	}
	meta, err := c.meta()
	if err != nil {
		return err
	}
	if c.Delay < 0 {
		return fmt.Errorf("--delay must not be negative, got %s", c.Delay)
	}
	job := jobqueue.Spec{Queue: c.Queue, Kind: c.Kind, Args: args, Key: c.Key, Priority: int(c.Priority),
		RunAt: c.RunAt, MaxAttempts: int(c.MaxAttempts), DedupeKey: c.DedupeKey,
		UniqueKey: c.UniqueKey, OnDuplicate: jobqueue.OnDuplicate(c.OnDuplicate), After: jobqueue.AllOf(c.After...),
		IfFailed: jobqueue.IfFailed(c.IfFailed), Tenant: c.Tenant, Meta: meta}
	if c.Delay > 0 {
		job.RunAt = time.Now().Add(c.Delay)
	}
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		id, err := jobqueue.Enqueue(ctx, conn, job)
		if err != nil {
			return err
		}
		return jobs.print(map[string]int64{"id": id}, []any{id})
	})
}

type jobsRetry struct {
	IDs []int64 `arg:"" name:"id" help:"All are retried, or none."`
}

func (c *jobsRetry) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.change(ctx, c.IDs, jobqueue.Retry, "retried")
}

type jobsCancel struct {
	IDs []int64 `arg:"" name:"id" help:"All are cancelled, or none."`
}

func (c *jobsCancel) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.change(ctx, c.IDs, jobqueue.Cancel, "cancelled")
}

func (c *jobsCommand) change(ctx context.Context, ids []int64, apply func(context.Context, jobqueue.DB, int64) (bool, error), done string) error {
	return c.with(ctx, func(conn *pgx.Conn) error {
		var changed []jobqueue.Record
		err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			for _, id := range ids {
				applied, err := apply(ctx, tx, id)
				if err != nil {
					return err
				}
				job, err := jobqueue.Get(ctx, tx, id)
				if err != nil {
					return err
				}
				if !applied && done == "retried" && job.Status == "cancelled" {
					return fmt.Errorf("job %d waits for one of %v that is cancelled or deleted, or has failed, so no job was retried", id, job.After)
				}
				// Cancelling an earlier one may have cancelled this one, which waited for it.
				if !applied && (job.Status != done || !slices.ContainsFunc(changed, func(c jobqueue.Record) bool { return slices.Contains(job.After, c.ID) })) {
					return fmt.Errorf("job %d is %s, so no job was %s", id, job.Status, done)
				}
				changed = append(changed, job)
			}
			return nil
		})
		if err != nil {
			return err
		}
		return c.printJobs(changed)
	})
}

type jobsDelete struct {
	IDs []int64 `arg:"" name:"id" help:"All are deleted, or none."`
}

func (c *jobsDelete) Run(ctx context.Context, jobs *jobsCommand) error {
	ids := slices.Compact(slices.Sorted(slices.Values(c.IDs)))
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			for _, id := range ids {
				if deleted, err := jobqueue.Delete(ctx, tx, id); err != nil {
					return err
				} else if !deleted {
					return fmt.Errorf("job %d is in_progress, so no job was deleted: cancel it first", id)
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
		return jobs.print(map[string]any{"deleted": ids}, []any{fmt.Sprintf("Deleted %d.", len(ids))})
	})
}

type jobsSignal struct {
	Name    string `arg:"" help:"The name that jobs await."`
	Payload string `arg:"" optional:"" help:"JSON, or - to read it from standard input."`
}

func (c *jobsSignal) Run(ctx context.Context, jobs *jobsCommand) (err error) {
	var payload any
	if c.Payload != "" {
		payload, err = readJSON("payload", c.Payload)
		if err != nil {
			return err
		}
	}
	return jobs.with(ctx, func(conn *pgx.Conn) error {
		first, err := jobqueue.Signal(ctx, conn, c.Name, payload)
		if err != nil {
			return err
		}
		outcome := "Sent."
		if !first {
			outcome = "Ignored: a signal of that name was sent before."
		}
		return jobs.print(map[string]any{"name": c.Name, "first": first}, []any{outcome})
	})
}

type jobsPause struct {
	Queue string `arg:"" help:"Its running jobs finish."`
}

func (c *jobsPause) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.setPaused(ctx, c.Queue, true)
}

type jobsResume struct {
	Queue string `arg:"" help:"Its workers are woken."`
}

func (c *jobsResume) Run(ctx context.Context, jobs *jobsCommand) error {
	return jobs.setPaused(ctx, c.Queue, false)
}

func (c *jobsCommand) setPaused(ctx context.Context, queue string, paused bool) error {
	apply, state := jobqueue.Resume, "resumed"
	if paused {
		apply, state = jobqueue.Pause, "paused"
	}
	return c.with(ctx, func(conn *pgx.Conn) error {
		if err := apply(ctx, conn, queue); err != nil {
			return err
		}
		return c.print(map[string]any{"queue": queue, "paused": paused}, []any{"Queue " + queue + " is " + state + "."})
	})
}
