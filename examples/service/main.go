// Command service is the smallest whole service: an order is stored with its
// event, relayed to the broker, and booked once. docs/service.md walks through it.
package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/kafka"
	"github.com/ferry/ferry/middleware/otelferry"
	_ "github.com/ferry/ferry/nats"
	"github.com/ferry/ferry/outbox"
)

func main() {
	url := flag.String("url", "nats://localhost:4222", "the broker: nats:// or kafka://")
	dsn := flag.String("db", "postgres://localhost:5432/shop", "the PostgreSQL database")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *url, *dsn); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url, dsn string) error {
	db, err := sql.Open("pgx", dsn)
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxIdleConns(20) // for 16 handlers and the relay

	shared := []broker.Middleware{otelferry.Middleware(otelferry.Config{})}
	s, err := newShop(ctx, db, outbox.Postgres, shared...)
	if err != nil {
		return err
	}
	bus, err := broker.Open(ctx, url, broker.Config{Source: "shop", Provision: true, Middleware: shared})
	if err != nil {
		return err
	}
	defer bus.Close()
	if _, err := bus.Subscribe(ctx, s.ledger, orders.Handler(book)); err != nil {
		return err
	}

	order := Order{ID: rand.Text(), Account: "acme", Cents: 1250}
	if err := s.place(ctx, order); err != nil {
		return err
	}
	log.Printf("placed order %s; it will appear in the table service_ledger. Ctrl-C stops", order.ID)

	ctx, stop := context.WithCancel(ctx)
	var relay sync.WaitGroup
	var relayErr error
	relay.Go(func() {
		defer stop()
		relayErr = s.outbox.Relay(ctx, bus)
	})
	err = bus.Run(ctx)
	stop()
	relay.Wait() // before the bus closes
	return errors.Join(err, relayErr)
}
