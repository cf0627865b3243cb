package pulsar_test

import (
	"context"
	"log"
	"os"

	native "github.com/apache/pulsar-client-go/pulsar"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/pulsar"
)

func ExampleNew() {
	ctx := context.Background()
	d, err := pulsar.New(ctx, pulsar.Config{
		Hosts:          []string{"localhost:6650"},
		Namespace:      "shop/live",
		Authentication: native.NewAuthenticationToken(os.Getenv("PULSAR_TOKEN")),
		Topics:         map[string]string{"orders": "persistent://legacy/sales/Orders"},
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

func ExampleFailover() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "pulsar://localhost:6650/shop/live", broker.Config{Source: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	handle := func(context.Context, *broker.Message) error { return nil }

	_, err = bus.Subscribe(ctx, broker.Subscription{
		Topic: "orders", Group: "billing",
		Options: []driver.Option{
			pulsar.Topic("persistent://legacy/sales/Orders"),
			pulsar.Subscription("billing service"),
			pulsar.Failover(),
		},
	}, handle)
	if err == nil {
		err = bus.Run(ctx)
	}
	if err != nil {
		log.Print(err)
	}
}
