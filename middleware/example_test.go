package middleware_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/middleware"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://policies", broker.Config{
		Source: "shop", Provision: true, Logger: slog.New(slog.DiscardHandler),
		Middleware: []broker.Middleware{
			middleware.Retry(middleware.RetryPolicy{MaxAttempts: 3, Initial: time.Millisecond}),
			middleware.DeadLetter(middleware.DeadLetterPolicy{Alert: func(_ context.Context, e broker.Event) {
				fmt.Printf("%s after attempt %d: %v\n", e.Step, e.Delivery.Attempt, e.Err)
				stop()
			}}),
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "orders", Group: "billing"},
		func(context.Context, *broker.Message) error { return errors.New("the bank is down") })
	if err != nil {
		log.Fatal(err)
	}
	if err := bus.Publish(ctx, "orders", &broker.Message{}); err != nil {
		log.Fatal(err)
	}
	if err := bus.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: dead-lettered after attempt 3: the bank is down
}
