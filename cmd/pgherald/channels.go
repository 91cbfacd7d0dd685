package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/textfile"
	"github.com/pgherald/pgherald/internal/token"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

func init() {
	subcommands = append(subcommands, kong.DynamicCommand("channels", "Publish to channels, list them and follow them.", "", &channelsCommand{}))
}

type channelsCommand struct {
	Upstream string `secret:"" placeholder:"DSN" help:"The database that has the channels. Required, except for token."`
	JSON     bool   `name:"json" help:"Print JSON."`

	List    channelsList    `cmd:"" help:"List the channels that have been published to, and count what waits for the scheduler."`
	Tail    channelsTail    `cmd:"" help:"Print a channel's messages as they come, each with its position."`
	Publish channelsPublish `cmd:"" help:"Publish a message."`
	Token   channelsToken   `cmd:"" help:"Sign a token that opens a browser's stream, for trying it."`
}

var errNoUpstream = settingsError{errors.New("missing flags: --upstream=DSN")}

// with runs a subcommand on a database that has the schema.
func (c *channelsCommand) with(ctx context.Context, run func(*pgx.Conn) error) error {
	if c.Upstream == "" {
		return errNoUpstream
	}
	return (&jobsCommand{Upstream: c.Upstream}).with(ctx, run)
}

type channelsList struct {
	After string `placeholder:"NAME" help:"Start after this name."`
	Limit int32  `default:"1000" min:"1" help:"The most channels to list, up to 100000."`
}

type channelRecord struct {
	Channel       string    `json:"channel"`
	FirstPosition *int64    `json:"first_position"`
	LastPosition  int64     `json:"last_position"`
	PublishedAt   time.Time `json:"published_at"`
}

func (c *channelsList) Run(ctx context.Context, parent *channelsCommand) error {
	return parent.with(ctx, func(conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, // rows carries the error
			"SELECT channel, first_position, last_position, published_at FROM pgherald.list_channels($1, $2)", c.After, c.Limit)
		records, err := pgx.CollectRows(rows, pgx.RowToStructByPos[channelRecord])
		if err != nil {
			return err
		}
		var staged int64
		var oldest time.Duration
		if err := conn.QueryRow(ctx, "SELECT staged, oldest_staged FROM pgherald.channel_stats()").Scan(&staged, &oldest); err != nil {
			return err
		}
		table := [][]any{{"CHANNEL", "FIRST", "LAST", "PUBLISHED"}}
		for _, record := range records {
			var first any = ""
			if record.FirstPosition != nil {
				first = *record.FirstPosition
			}
			table = append(table, []any{record.Channel, first, record.LastPosition, record.PublishedAt})
		}
		if len(records) == int(c.Limit) {
			table = append(table, nil, []any{"There may be more: use --after or --limit."})
		}
		if staged > 0 {
			table = append(table, nil, []any{fmt.Sprintf("Waiting for the scheduler: %d, the oldest for %s.", staged, oldest.Round(time.Millisecond))})
		}
		return (&jobsCommand{JSON: parent.JSON}).print(
			map[string]any{"channels": records, "staged": staged, "oldest_staged_seconds": oldest.Seconds()}, table...)
	})
}

type channelsTail struct {
	Channel string  `arg:"" help:"Its exact name."`
	Cursor  *string `xor:"start" placeholder:"TEXT" help:"Resume from this cursor. The first and the last go to standard error, and --json has each message's."`
	After   *int64  `xor:"start" placeholder:"N" help:"Start after this position; 0 is the beginning. Default: only new messages."`
	Oldest  bool    `xor:"start" help:"Start with the oldest message that is kept."`
	Count   int     `placeholder:"N" min:"0" help:"Stop after this many messages."`
}

func (c *channelsTail) Run(ctx context.Context, parent *channelsCommand, log *slog.Logger) error {
	start := channels.Start{Position: channels.Latest, OnStart: func(first string) error {
		_, err := fmt.Fprintln(os.Stderr, "cursor:", first)
		return err
	}}
	switch {
	case c.Cursor != nil && *c.Cursor == "":
		return errors.New("--cursor is empty")
	case c.Cursor != nil:
		start.Cursor = *c.Cursor
	case c.Oldest:
		start.Position = channels.Oldest
	case c.After != nil && *c.After < 0:
		return fmt.Errorf("--after must be 0 or more, got %d", *c.After)
	case c.After != nil:
		start.Position = *c.After
	}
	pool, err := parent.openPool(ctx)
	if err != nil {
		return err
	}
	defer pool.Close()
	client := channels.New(pool)
	client.Logger = log
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetEscapeHTML(false)
	printed, cursor := 0, ""
	defer func() {
		if printed > 0 {
			fmt.Fprintln(os.Stderr, "cursor:", cursor)
		}
	}()
	for message, err := range client.Follow(ctx, c.Channel, start) {
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, channels.ErrPruned):
			return fmt.Errorf("%w; --oldest starts with what is kept", err)
		case err != nil:
			return err
		case parent.JSON:
			err = encoder.Encode(map[string]any{"position": message.Position, "payload": message.Payload, "cursor": message.Cursor})
		default:
			_, err = fmt.Println(message.Position, jobsCell(message.Payload))
		}
		if err != nil {
			return err
		}
		printed, cursor = printed+1, message.Cursor
		if printed == c.Count {
			return nil
		}
	}
	return nil
}

// openPool fails for a wrong address or a missing schema, which a subscription would wait out.
func (c *channelsCommand) openPool(ctx context.Context) (*pgxpool.Pool, error) {
	if c.Upstream == "" {
		return nil, errNoUpstream
	}
	conn, err := connectJobDatabase(ctx, c.Upstream)
	if err != nil {
		return nil, err
	}
	defer scheduler.Close(conn)
	if err := jobqueue.CheckSchema(ctx, conn); err != nil {
		return nil, fmt.Errorf("database %q: %w", cmp.Or(conn.Config().Database, conn.Config().User), err)
	}
	config, err := pgxpool.ParseConfig("sslmode=disable pool_max_conns=1")
	if err != nil {
		return nil, err
	}
	config.ConnConfig = conn.Config()
	return pgxpool.NewWithConfig(ctx, config)
}

type channelsPublish struct {
	Channel string `arg:"" help:"1 to 63 bytes."`
	Payload string `arg:"" help:"Text of up to 1 MiB, or - to read it from standard input."`
}

const maxPublished = 1 << 20

func (c *channelsPublish) Run(ctx context.Context, parent *channelsCommand) error {
	payload := c.Payload
	if payload == "-" {
		input, err := io.ReadAll(io.LimitReader(textfile.Decode(os.Stdin), maxPublished+1))
		if err != nil {
			return fmt.Errorf("read the payload: %w", err)
		}
		if len(input) > maxPublished {
			return fmt.Errorf("payload must be at most %d bytes of text", maxPublished)
		}
		payload = string(input)
	}
	return parent.with(ctx, func(conn *pgx.Conn) error { return channels.Publish(ctx, conn, c.Channel, payload) })
}

type channelsToken struct {
	Channels []string      `arg:"" sep:"none" help:"The names that it allows, or prefixes that end in *."`
	Database string        `required:"" placeholder:"NAME" help:"The database that has those channels."`
	TTL      time.Duration `name:"ttl" default:"1h" min:"1s" help:"How long it lasts."`
	tokenFlags
}

func (c *channelsToken) Run(parent *channelsCommand) error {
	if c.Database == "" {
		return settingsError{errors.New("--database is empty")}
	}
	grant := token.Grant{Database: c.Database, Channels: c.Channels, Expires: time.Now().Add(c.TTL).Truncate(time.Second)}
	signed, err := token.Sign(c.tokenOptions(), grant)
	if err != nil {
		return settingsError{fmt.Errorf("--events-jwt-secret: %w", err)}
	}
	if len(signed) > token.MaxSize {
		return fmt.Errorf("the token would have %d bytes, and may have %d: use prefixes", len(signed), token.MaxSize)
	}
	if parent.JSON {
		return json.NewEncoder(os.Stdout).Encode(map[string]any{"token": signed, "expires_at": grant.Expires})
	}
	_, err = fmt.Println(signed)
	return err
}
