package broker_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
)

type Order struct {
	ID      string `json:"id"`
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
}

var orders = broker.Topic[Order]{
	Name: "orders", Type: "order.placed", Version: "1",
	Key: func(o Order) string { return o.Account },
}

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://shop", broker.Config{Source: "shop", Provision: true})
	if err != nil {
		log.Print(err)
		return
	}
	defer bus.Close()

	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: orders.Name, Group: "billing"},
		orders.Handler(func(ctx context.Context, o Order) error {
			fmt.Println("charging", o.Account, o.Cents, "on attempt", broker.DeliveryFrom(ctx).Attempt)
			stop()
			return nil
		}))
	if err == nil {
		err = orders.Publish(ctx, bus, Order{ID: "o-1", Account: "acme", Cents: 1250})
	}
	if err = errors.Join(err, bus.Run(ctx)); err != nil {
		log.Print(err)
	}
	// Output: charging acme 1250 on attempt 1
}
