package cdc_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/outbox/cdc"
)

// This needs PostgreSQL, a migrated outbox and the import of a broker's driver.
func ExampleRelay() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	bus, err := broker.Open(ctx, os.Getenv("BROKER_URL"), broker.Config{Source: "relay"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()

	err = cdc.Relay(ctx, bus, cdc.Config{URL: "postgres://relay@localhost:5432/shop"})
	if err != nil {
		log.Fatal(err)
	}
}
