package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/scheduler"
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
	Show    jobsShow    `cmd:"" help:"Show a job with its arguments and errors."`
	Retry   jobsRetry   `cmd:"" help:"Run failed, cancelled or delayed jobs now."`
	Cancel  jobsCancel  `cmd:"" help:"Cancel unfinished jobs."`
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
		return err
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
}

// maxArgsInput leaves room for white space around the most that the schema accepts.
const maxArgsInput = 16 << 20

func (c *jobsEnqueue) Run(ctx context.Context, jobs *jobsCommand) (err error) {
	args := []byte(c.Args)
	if c.Args == "-" {
		if args, err = io.ReadAll(io.LimitReader(os.Stdin, maxArgsInput+1)); err != nil {
			return fmt.Errorf("read args: %w", err)
		}
	}
	if len(args) > maxArgsInput {
		return errors.New("args must be at most 1048576 bytes of JSON")
	}
	if err := json.Unmarshal(args, new(json.RawMessage)); err != nil {
		return fmt.Errorf("args must be JSON: %w", err)
	}
	if c.Delay < 0 {
		return fmt.Errorf("--delay must not be negative, got %s", c.Delay)
	}
	job := jobqueue.Spec{Queue: c.Queue, Kind: c.Kind, Args: json.RawMessage(args), Key: c.Key, Priority: int(c.Priority),
		RunAt: c.RunAt, MaxAttempts: int(c.MaxAttempts), DedupeKey: c.DedupeKey}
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
		var changed []jobRecord
		err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			for _, id := range ids {
				applied, err := apply(ctx, tx, id)
				if err != nil {
					return err
				}
				job, err := readJob(ctx, tx, id)
				if err != nil {
					return err
				}
				if !applied {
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
