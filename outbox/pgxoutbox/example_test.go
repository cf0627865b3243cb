package pgxoutbox_test

import (
	"context"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/outbox"
	"github.com/ferry/ferry/outbox/pgxoutbox"
)

// This needs PostgreSQL and a migrated outbox.
func Example() {
	type Order struct{ ID string }
	orders, order := broker.Topic[Order]{Name: "orders"}, Order{ID: "o-1"}
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost:5432/shop")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	ob, err := pgxoutbox.New(pool, outbox.Config{Source: "shop"})
	if err != nil {
		log.Fatal(err)
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return orders.Publish(ctx, ob.In(tx), order)
	})
	if err != nil {
		log.Fatal(err)
	}
}
