package broker_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ferry/ferry/broker"
)

type (
	Quote struct{ Item string }
	Price struct{ Cents int64 }
)

var (
	pricing    = broker.Service[Quote, Price]{Requests: broker.Topic[Quote]{Name: "quotes"}}
	errNotSold = &broker.RemoteError{Code: "not-sold", Message: "we do not sell that"}
)

func servePrices(ctx context.Context, bus *broker.Bus) error {
	_, err := pricing.Serve(ctx, bus, broker.Subscription{Group: "pricing"},
		func(ctx context.Context, q Quote) (Price, error) {
			if q.Item != "tea" {
				return Price{}, errNotSold
			}
			return Price{Cents: 350}, nil
		})
	return err
}

func askPrices(ctx context.Context, bus *broker.Bus) error {
	client, err := pricing.Client(ctx, bus) // make it once, and share it
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for _, item := range []string{"tea", "gold"} {
		switch price, err := client.Call(ctx, Quote{Item: item}); {
		case err == nil:
			fmt.Println(item, "costs", price.Cents)
		case errors.Is(err, errNotSold):
			fmt.Println(item, "is not sold")
		default:
			return err
		}
	}
	return nil
}

func ExampleService() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "mem://prices", broker.Config{Source: "shop", Provision: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()
	go func() { _ = bus.Run(ctx) }() // until Close
	if err := errors.Join(servePrices(ctx, bus), askPrices(ctx, bus)); err != nil {
		fmt.Println(err)
	}
	// Output:
	// tea costs 350
	// gold is not sold
}
