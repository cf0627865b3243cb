package inbox_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/outbox"
)

type Payment struct {
	Account string
	Cents   int64
}

var payments = broker.Topic[Payment]{Name: "payments", Key: func(p Payment) string { return p.Account }}

func subscribe(ctx context.Context, bus *broker.Bus, db *sql.DB) error {
	in, err := inbox.New(db, inbox.Config{Dialect: inbox.SQLite})
	if err != nil {
		return err
	}
	if err := in.Migrate(ctx); err != nil {
		return err
	}
	sub := broker.Subscription{Topic: payments.Name, Group: "ledger", Middleware: []broker.Middleware{in.Middleware()}}
	_, err = bus.Subscribe(ctx, sub, payments.Handler(func(ctx context.Context, p Payment) error {
		_, err := inbox.Tx(ctx).ExecContext(ctx, "INSERT INTO entries (account, cents) VALUES (?, ?)", p.Account, p.Cents)
		return err
	}))
	return err
}

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	db, err := sql.Open("sqlite3", ":memory:")
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1)
	_, err = db.ExecContext(ctx, "CREATE TABLE entries (account text, cents integer)")
	check(err)
	stopAfterLast := around(func(ctx context.Context, m *broker.Message, next broker.Handler) error {
		if m.ID == "p-2" {
			defer stop()
		}
		return next(ctx, m)
	})
	bus, err := broker.Open(ctx, "mem://example", broker.Config{
		Source: "bank", Provision: true, Middleware: []broker.Middleware{stopAfterLast}, Logger: slog.New(slog.DiscardHandler),
	})
	check(err)
	defer bus.Close()
	check(subscribe(ctx, bus, db))
	for _, id := range []string{"p-1", "p-1", "p-2"} {
		check(payments.Publish(ctx, bus, Payment{"acct-1", 100}, broker.WithID(id)))
	}
	check(bus.Run(ctx))

	var balance int
	check(db.QueryRow("SELECT SUM(cents) FROM entries").Scan(&balance))
	fmt.Println(balance)
	// Output: 200
}

func ExampleTx() {
	var ob *outbox.Outbox // on the inbox's database
	receipts := broker.Topic[Payment]{Name: "receipts"}

	_ = payments.Handler(func(ctx context.Context, p Payment) error {
		return receipts.Publish(ctx, ob.In(inbox.Tx(ctx)), p)
	})
}

func ExampleInbox_Parked() {
	_ = func(ctx context.Context, in *inbox.Inbox) error {
		for key, err := range in.Parked(ctx) {
			if err != nil {
				return err
			}
			fmt.Printf("%s: %q has %d waiting, after: %s\n", key.Group, key.Key, key.Behind, key.Failure.Error)
			if err := in.Redrive(ctx, key.Ref); err != nil && !errors.Is(err, inbox.ErrNotParked) {
				return err
			}
		}
		return nil
	}
}
