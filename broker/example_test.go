package broker_test

import (
	"context"
	"errors"
	"fmt"
	"time"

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

func run(ctx context.Context, url string) error {
	bus, err := broker.Open(ctx, url, broker.Config{Source: "shop", Provision: true})
	if err != nil {
		return err
	}
	defer bus.Close()

	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: orders.Name, Group: "billing"},
		orders.Handler(func(ctx context.Context, o Order) error {
			fmt.Println("charging", o.Account, o.Cents)
			return nil // an error is retried, and in the end dead-lettered
		}))
	if err != nil {
		return err
	}
	if err := orders.Publish(ctx, bus, Order{ID: "o-1", Account: "acme", Cents: 1250}); err != nil {
		return err
	}
	return bus.Run(ctx) // until ctx ends; then it drains
}

func Example() {
	ctx, stop := context.WithTimeout(context.Background(), 2*time.Second) // a service would use signal.NotifyContext
	defer stop()
	if err := run(ctx, "mem://shop"); err != nil {
		fmt.Println(err)
	}
	// Output: charging acme 1250
}

func ExampleBatchError() {
	ctx := context.Background()
	bus, openErr := broker.Open(ctx, "mem://batch", broker.Config{Source: "shop", Provision: true})
	if openErr != nil {
		fmt.Println(openErr)
		return
	}
	defer bus.Close()
	msgs := []*broker.Message{{ID: "huge", Key: "a", Body: make([]byte, 2<<20)}, {ID: "behind it", Key: "a"}, {ID: "other", Key: "b"}}

	err := bus.Publish(ctx, "orders", msgs...)
	if batch, ok := errors.AsType[*broker.BatchError](err); ok {
		for i, err := range batch.Errs {
			switch {
			case broker.IsPermanent(err):
				fmt.Println(msgs[i].ID, "can never be sent")
			case errors.Is(err, broker.ErrRejected):
				fmt.Println(msgs[i].ID, "was not stored")
			case errors.Is(err, broker.ErrUnknown):
				fmt.Println(msgs[i].ID, "may arrive")
			}
		}
	}
	// Output:
	// huge can never be sent
	// behind it was not stored
}

func ExampleMux() {
	type Refund struct{ Cents int64 }
	charge := func(cents int64) error {
		_, err := fmt.Println("charging", cents)
		return err
	}

	refunds := broker.Topic[Refund]{Name: "orders", Type: "order.refunded"}
	handler := broker.Mux(nil, // no fallback: any other type is dead-lettered
		orders.On(func(ctx context.Context, o Order) error { return charge(o.Cents) }),
		refunds.On(func(ctx context.Context, r Refund) error { return charge(-r.Cents) }),
	)

	fmt.Println(handler(context.Background(), &broker.Message{Type: "order.refunded", Body: []byte(`{"Cents": 5}`)}))
	// Output:
	// charging -5
	// <nil>
}
