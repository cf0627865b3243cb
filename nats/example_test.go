package nats_test

import (
	"context"
	"fmt"
	"log"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/nats"
	"github.com/ferry/ferry/testkit/natstest"
)

// An existing stream of orders.> becomes the topic "orders", and the rest of
// each subject its route.
func ExampleTopic() {
	if err := existing(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: eu.paid 42
}

func existing(ctx context.Context) error {
	server, err := natstest.New()
	if err != nil {
		return err
	}
	defer server.Close()

	d, err := nats.New(ctx, nats.Config{
		Hosts:  []string{server.Addr()},
		Topics: map[string]nats.Topic{"orders": {Stream: "ORDERS", Subject: "orders.>"}},
	})
	if err != nil {
		return err
	}
	bus, err := broker.New(d, broker.Config{Source: "billing", Provision: true})
	if err != nil {
		return err
	}
	defer bus.Close()

	// What another team did with the native client.
	js := d.JetStream()
	if _, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}); err != nil {
		return err
	}
	if _, err := js.Publish(ctx, "orders.eu.paid", []byte("42")); err != nil {
		return err
	}

	running, stop := context.WithCancel(ctx)
	defer stop()
	sub := broker.Subscription{Topic: "orders", Group: "billing", Filter: []string{"eu.*"}}
	_, err = bus.Subscribe(ctx, sub, func(_ context.Context, m *broker.Message) error {
		fmt.Println(m.Route, string(m.Body))
		stop()
		return nil
	})
	if err != nil {
		return err
	}
	return bus.Run(running)
}
