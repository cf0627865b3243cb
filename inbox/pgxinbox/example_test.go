package pgxinbox_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/inbox/pgxinbox"
)

// This needs PostgreSQL, a migrated inbox and the import of a broker's driver.
func Example() {
	type Payment struct {
		Account string
		Cents   int64
	}
	payments := broker.Topic[Payment]{Name: "payments", Key: func(p Payment) string { return p.Account }}
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pool, err := pgxpool.New(ctx, "postgres://localhost:5432/bank")
	check(err)
	defer pool.Close()
	bus, err := broker.Open(ctx, os.Getenv("BROKER_URL"), broker.Config{Source: "bank"})
	check(err)
	defer bus.Close()

	in, err := pgxinbox.New(pool, inbox.Config{})
	handler := payments.Handler(func(ctx context.Context, p Payment) error {
		_, err := pgxinbox.Tx(ctx).Exec(ctx, "INSERT INTO entries (account, cents) VALUES ($1, $2)", p.Account, p.Cents)
		return err
	})
	check(err)
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: payments.Name, Group: "ledger", Middleware: []broker.Middleware{in.Middleware()}}, handler)
	check(err)
	check(bus.Run(ctx))
}
