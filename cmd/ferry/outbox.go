package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/internal/view"
	"github.com/ferry/ferry/outbox"
)

type outboxFlags struct {
	*app
	db, table string
}

func (a *app) outboxCommand() *cobra.Command {
	f := &outboxFlags{app: a}
	cmd := &cobra.Command{Use: "outbox", Short: "Migrate, inspect and relay an outbox table"}
	cmd.PersistentFlags().StringVar(&f.db, "db", "", "the database: "+databaseUsage+" (default $FERRY_DB)")
	cmd.PersistentFlags().StringVar(&f.table, "table", "ferry_outbox", "the outbox's table, or schema.table")
	return parent(cmd, f.migrateCommand(), f.statusCommand(), f.relayCommand(), f.retryCommand())
}

// with lends the outbox to use. Unless it is to be migrated, its tables must be up to date.
func (f *outboxFlags) with(ctx context.Context, migrating bool, use func(*outbox.Outbox) error) error {
	address := databaseAddress(f.db)
	if address == "" {
		return usagef("no database is named: pass --db or set FERRY_DB, to %s", databaseUsage)
	}
	return withDatabase(ctx, address, migrating, func(d database) error {
		ob, err := outbox.New(d.DB, outbox.Config{Dialect: d.dialect, Source: "ferry", Table: f.table, Logger: f.logger(slog.LevelInfo)})
		if err != nil {
			return withCode(exitUsage, err)
		}
		if !migrating {
			err = ob.Check(ctx)
		}
		if errors.Is(err, outbox.ErrSchema) {
			return fmt.Errorf("%w\nCheck --table, or run 'ferry outbox migrate'", err)
		}
		if err != nil {
			return err
		}
		return use(ob)
	})
}

func (f *outboxFlags) migrateCommand() *cobra.Command {
	return &cobra.Command{
		Use: "migrate", Short: "Create or upgrade the outbox's tables", Args: names(0, 0),
		RunE: f.does(func(ctx context.Context, _ []string) error {
			return f.with(ctx, true, func(ob *outbox.Outbox) error {
				result := struct {
					versioned
					Table   string `json:"table"`
					Changed bool   `json:"changed"`
				}{v1, f.table, ob.Check(ctx) != nil}
				if err := ob.Migrate(ctx); err != nil {
					return err
				}
				if result.Changed {
					return f.report(result, "Migrated %s.", f.table)
				}
				return f.report(result, "%s is up to date.", f.table)
			})
		}),
	}
}

type outboxStatus struct {
	versioned
	Pending    int64       `json:"pending"`
	Scheduled  int64       `json:"scheduled"`
	Parked     int64       `json:"parked"`
	Held       int64       `json:"held"`
	OldestAge  float64     `json:"oldest_age_seconds"`
	ParkedRows []parkedRow `json:"parked_rows"`
}

type parkedRow struct {
	Seq      int64     `json:"seq"`
	Topic    string    `json:"topic"`
	ID       view.Text `json:"id"`
	Key      view.Text `json:"key"`
	Attempts int       `json:"attempts"`
	Error    string    `json:"error"`
}

func (f *outboxFlags) statusCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use: "status", Short: "Count the unsent rows, and list the parked ones", Args: names(0, 0),
		Long: "Status counts the rows that have not been sent, and lists the parked ones. It exits with 3 if any is parked.",
		RunE: f.does(func(ctx context.Context, _ []string) error {
			return f.with(ctx, false, func(ob *outbox.Outbox) error { return f.status(ctx, ob, limit) })
		}),
	}
	cmd.Flags().UintVar(&limit, "limit", 20, "list at most this many parked rows")
	return cmd
}

func (f *outboxFlags) status(ctx context.Context, ob *outbox.Outbox, limit uint) error {
	b, err := ob.Backlog(ctx)
	if err != nil {
		return err
	}
	s := outboxStatus{v1, b.Pending, b.Scheduled, b.Parked, b.Held, b.OldestAge.Seconds(), []parkedRow{}}
	for p, err := range ob.Parked(ctx) {
		if err != nil {
			return err
		}
		if uint(len(s.ParkedRows)) == limit {
			break
		}
		s.ParkedRows = append(s.ParkedRows, parkedRow{p.Seq, p.Topic, view.Text(p.Message.ID), view.Text(p.Message.Key), p.Attempts, p.Error})
	}
	if f.json {
		err = f.printJSON(s)
	} else {
		t := f.app.table("PENDING", "SCHEDULED", "PARKED", "HELD", "OLDEST")
		t.row(number(b.Pending), number(b.Scheduled), number(b.Parked), number(b.Held), age(b.OldestAge))
		err = errors.Join(t.flush(), f.printParked(s))
	}
	if err == nil && b.Parked > 0 {
		return errFindings
	}
	return err
}

func (f *outboxFlags) printParked(s outboxStatus) error {
	if len(s.ParkedRows) == 0 {
		return nil
	}
	err := f.printf("\nParked (%s of %s); 'ferry outbox retry SEQ' sends one again:\n", number(len(s.ParkedRows)), number(s.Parked))
	t := f.app.table("SEQ", "TOPIC", "KEY", "ATTEMPTS", "ERROR")
	for _, p := range s.ParkedRows {
		t.row(strconv.FormatInt(p.Seq, 10), p.Topic, view.Cut(string(p.Key), 40), number(p.Attempts), p.Error)
	}
	return errors.Join(err, t.flush())
}

func (f *outboxFlags) relayCommand() *cobra.Command {
	var create bool
	cmd := &cobra.Command{
		Use: "relay", Short: "Publish the outbox's rows until interrupted", Args: names(0, 0),
		Long: "Relay publishes the outbox's rows until interrupted. It shares the work with any other relay, in a service or not.",
		RunE: f.does(func(ctx context.Context, _ []string) error {
			return f.with(ctx, false, func(ob *outbox.Outbox) error {
				return f.withBus(ctx, broker.Config{Provision: create, Logger: f.logger(slog.LevelInfo)}, func(bus *broker.Bus) error {
					fmt.Fprintf(f.stderr, "Relaying %s. Press Ctrl-C to stop.\n", f.table)
					return ob.Relay(ctx, bus)
				})
			})
		}),
	}
	cmd.Flags().BoolVar(&create, "create", false, "create topics that are missing")
	return cmd
}

func (f *outboxFlags) retryCommand() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use: "retry {SEQ... | --all}", Aliases: []string{"redrive"}, Short: "Give parked rows fresh attempts", Args: names(0, math.MaxInt),
		RunE: f.does(func(ctx context.Context, args []string) error {
			if all == (len(args) > 0) {
				return usagef("name the rows as 'ferry outbox status' numbers them, or pass --all, but not both")
			}
			var rows []int64
			for _, arg := range args {
				seq, err := strconv.ParseInt(arg, 10, 64)
				if err != nil {
					return usagef("%q is not a row's number: see SEQ in 'ferry outbox status'", arg)
				}
				rows = append(rows, seq)
			}
			return f.with(ctx, false, func(ob *outbox.Outbox) error {
				n, err := retryRows(ctx, ob, rows)
				return errors.Join(err, f.report(struct {
					versioned
					Retried int `json:"retried"`
				}{v1, n}, "Released %s to the relay.", count(n, "row")))
			})
		}),
	}
	cmd.Flags().BoolVar(&all, "all", false, "retry every parked row")
	return cmd
}

// retryRows retries the rows given, or without any, all that are parked.
func retryRows(ctx context.Context, ob *outbox.Outbox, rows []int64) (n int, err error) {
	for _, seq := range rows {
		if err := ob.Redrive(ctx, seq); err != nil {
			return n, err
		}
		n++
	}
	if len(rows) > 0 {
		return n, nil
	}
	for p, err := range ob.Parked(ctx) {
		if err == nil {
			err = ob.Redrive(ctx, p.Seq)
		}
		if err == nil {
			n++
		} else if !errors.Is(err, outbox.ErrNotParked) { // someone else was quicker
			return n, err
		}
	}
	return n, nil
}
