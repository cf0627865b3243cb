package rabbit_test

import (
	"context"
	"log"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

func Example() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "amqp://guest:guest@localhost:5672/", broker.Config{Source: "billing", Provision: true})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
}

func ExampleQueue() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "amqp://localhost/", broker.Config{Source: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	handle := func(_ context.Context, m *broker.Message) error {
		log.Println(m.Route, m.Headers.Get("x-death"))
		return nil
	}

	_, err = bus.Subscribe(ctx, broker.Subscription{
		Topic: "orders", Group: "billing", Unordered: true,
		Options: []driver.Option{rabbit.Queue("legacy")},
	}, handle)
	if err == nil {
		err = bus.Run(ctx)
	}
	if err != nil {
		log.Println(err)
	}
}

func ExampleNew() {
	ctx := context.Background()
	d, err := rabbit.New(ctx, rabbit.Config{
		Hosts: []string{"localhost:5672"},
		Topics: map[string]rabbit.Topic{
			"orders":    {Exchange: "Shop/Orders", Kind: "direct", RoutingKey: "created"},
			"documents": {Kind: "headers"},
			"mail":      {Queue: "outgoing-mail"},
			"audit":     {Stream: true},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	bus, err := broker.New(d, broker.Config{Source: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
}
