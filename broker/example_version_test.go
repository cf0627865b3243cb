package broker_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ferry/ferry/broker"
)

type (
	PaidV1 struct{ Euros int64 }
	PaidV2 struct{ Cents int64 }
	Paid   struct {
		Minor    int64
		Currency string
	}
)

var paidV1 = broker.Topic[PaidV1]{Name: "payments", Type: "paid", Version: "1"}

var paidV2 = broker.Topic[PaidV2]{
	Name: "payments", Type: "paid", Version: "2",
	Previous: broker.Upcast(paidV1, func(_ context.Context, p PaidV1) (PaidV2, error) {
		return PaidV2{Cents: 100 * p.Euros}, nil
	}),
}

var paid = broker.Topic[Paid]{
	Name: "payments", Type: "paid", Version: "3",
	Previous: broker.Upcast(paidV2, func(_ context.Context, p PaidV2) (Paid, error) {
		return Paid{Minor: p.Cents, Currency: "EUR"}, nil
	}),
}

// printPayments publishes, and prints what one handler of the latest version gets, up to a payment in yen.
func printPayments(publish func(context.Context, broker.Publisher) error) {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://versions", broker.Config{Source: "shop", Provision: true})
	check(err)
	defer bus.Close()
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: paid.Name, Group: "ledger"},
		paid.Handler(func(ctx context.Context, p Paid) error {
			fmt.Println(p.Minor, p.Currency, "from version", broker.DeliveryFrom(ctx).Message.Version)
			if p.Currency == "JPY" {
				stop()
			}
			return nil
		}))
	check(err)
	inOrder := broker.PublisherFunc(func(ctx context.Context, topic string, msgs ...*broker.Message) error {
		for _, m := range msgs {
			m.Key = "acme"
		}
		return bus.Publish(ctx, topic, msgs...)
	})
	check(publish(ctx, inOrder))
	check(paid.Publish(ctx, inOrder, Paid{Minor: 900, Currency: "JPY"}))
	check(bus.Run(ctx))
}

func ExampleUpcast() {
	printPayments(func(ctx context.Context, bus broker.Publisher) error {
		if err := paidV1.Publish(ctx, bus, PaidV1{Euros: 12}); err != nil {
			return err
		}
		return paidV2.Publish(ctx, bus, PaidV2{Cents: 350})
	})
	// Output:
	// 1200 EUR from version 1
	// 350 EUR from version 2
	// 900 JPY from version 3
}

func ExamplePublishBoth() {
	printPayments(func(ctx context.Context, bus broker.Publisher) error {
		return broker.PublishBoth(ctx, bus, paidV2, PaidV2{Cents: 350}, paid, Paid{Minor: 350, Currency: "EUR"})
	})
	// Output:
	// 350 EUR from version 2
	// 900 JPY from version 3
}
