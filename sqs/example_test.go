package sqs_test

import (
	"context"
	"log"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/sqs"
)

func Example_existingTopology() {
	ctx := context.Background()
	bill := func(ctx context.Context, m *broker.Message) error { return nil }

	d, err := sqs.New(ctx, sqs.Config{Topics: map[string]string{
		"orders":             "arn:aws:sns:us-east-1:123456789012:Orders",
		"orders.billing.dlq": "BillingFailures",
	}})
	if err != nil {
		log.Fatal(err)
	}
	bus, err := broker.New(d, broker.Config{Source: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	_, err = bus.Subscribe(ctx, broker.Subscription{
		Topic: "orders", Group: "billing", Unordered: true,
		Options: []driver.Option{sqs.Queue("https://sqs.us-east-1.amazonaws.com/123456789012/Billing")},
	}, bill)
	if err != nil {
		log.Fatal(err)
	}
	if err := bus.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
