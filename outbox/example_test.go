package outbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/outbox"
)

type Order struct{ ID, Status string }

var orders = broker.Topic[Order]{Name: "orders", Type: "order.changed", Key: func(o Order) string { return o.ID }}

func setUp(ctx context.Context, db *sql.DB, dialect outbox.Dialect) (*outbox.Outbox, error) {
	ob, err := outbox.New(db, outbox.Config{Dialect: dialect, Source: "shop"})
	if err != nil {
		return nil, err
	}
	return ob, ob.Migrate(ctx)
}

func saveOrder(ctx context.Context, db *sql.DB, ob *outbox.Outbox, order Order) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, "UPDATE orders SET status = $1 WHERE id = $2", order.Status, order.ID); err != nil {
		return err
	}
	if err := orders.Publish(ctx, ob.In(tx), order); err != nil {
		return err
	}
	return tx.Commit()
}

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	db, err := sql.Open("sqlite3", ":memory:")
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1) // each connection would have a database of its own
	_, err = db.Exec("CREATE TABLE orders AS SELECT 'o-1' AS id, 'placed' AS status")
	check(err)
	ob, err := setUp(ctx, db, outbox.SQLite)
	check(err)
	check(saveOrder(ctx, db, ob, Order{ID: "o-1", Status: "paid"}))

	bus, err := broker.Open(ctx, "mem://outbox-example", broker.Config{Source: "shop", Provision: true})
	check(err)
	defer bus.Close()
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: orders.Name, Group: "billing"},
		orders.Handler(func(_ context.Context, o Order) error {
			fmt.Println(o.ID, o.Status)
			stop()
			return nil
		}))
	check(err)
	go func() { check(bus.Run(ctx)) }()

	err = ob.Relay(ctx, bus) // runs until ctx ends
	check(err)
	// Output: o-1 paid
}

// The examples below need a server, so they are compiled but not run.
var (
	ctx   context.Context
	ob    *outbox.Outbox
	tx    *sql.Tx
	order Order
)

func ExampleOutbox_In_scheduled() {
	err := orders.Publish(ctx, ob.In(tx), order, broker.WithDeliverAt(time.Now().Add(30*24*time.Hour)))
	log.Print(err)
}

func ExampleOutbox_Parked() {
	for p, err := range ob.Parked(ctx) {
		if err == nil {
			log.Printf("redriving %s on %s, which failed with %s", p.Message.ID, p.Topic, p.Error)
			err = ob.Redrive(ctx, p.Seq)
		}
		if err != nil {
			log.Fatal(err)
		}
	}
}

func ExampleMigrationSQL() {
	script, err := outbox.MigrationSQL(outbox.Config{Dialect: outbox.Postgres, Table: "shop.outbox"}, 0)
	log.Print(script, err)
}
