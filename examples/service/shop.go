package main

import (
	"context"
	"database/sql"
	"errors"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/outbox"
)

// Order is the event.
type Order struct {
	ID      string `json:"id"`
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
}

var orders = broker.Topic[Order]{
	Name: "orders", Type: "order.placed", Version: "1",
	Key: func(o Order) string { return o.Account },
}

const schema = `
CREATE TABLE IF NOT EXISTS service_orders (id text PRIMARY KEY, account text NOT NULL, cents bigint NOT NULL);
CREATE TABLE IF NOT EXISTS service_ledger (order_id text NOT NULL, account text NOT NULL, cents bigint NOT NULL)`

var errNotPositive = errors.New("the amount is not positive")

type shop struct {
	db     *sql.DB
	outbox *outbox.Outbox
	ledger broker.Subscription
}

func newShop(ctx context.Context, db *sql.DB, dialect outbox.Dialect, shared ...broker.Middleware) (*shop, error) {
	ob, err := outbox.New(db, outbox.Config{Dialect: dialect, Source: "shop", Middleware: shared})
	if err != nil {
		return nil, err
	}
	in, err := inbox.New(db, inbox.Config{Dialect: dialect})
	if err != nil {
		return nil, err
	}
	ledger := broker.Subscription{Topic: orders.Name, Group: "ledger", Middleware: []broker.Middleware{in.Middleware()}}
	_, err = db.ExecContext(ctx, schema)
	return &shop{db, ob, ledger}, errors.Join(err, ob.Migrate(ctx), in.Migrate(ctx))
}

func (s *shop) place(ctx context.Context, o Order) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, "INSERT INTO service_orders VALUES ($1, $2, $3)", o.ID, o.Account, o.Cents); err != nil {
		return err
	}
	if err := orders.Publish(ctx, s.outbox.In(tx), o); err != nil {
		return err
	}
	return tx.Commit()
}

func book(ctx context.Context, o Order) error {
	if o.Cents <= 0 {
		return broker.Permanent(errNotPositive)
	}
	_, err := inbox.Tx(ctx).ExecContext(ctx, "INSERT INTO service_ledger VALUES ($1, $2, $3)", o.ID, o.Account, o.Cents)
	return err
}
