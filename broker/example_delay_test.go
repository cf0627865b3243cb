package broker_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ferry/ferry/broker"
)

func ExampleWithDeliverAt() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://delay", broker.Config{Source: "shop", Provision: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()

	reminders, now := broker.Topic[string]{Name: "reminders", Key: func(string) string { return "acme" }}, time.Now()
	err = errors.Join(
		reminders.Publish(ctx, bus, "too late", broker.WithExpiresAt(now)),
		reminders.Publish(ctx, bus, "at once"),
		reminders.Publish(ctx, bus, "in a moment", broker.WithDeliverAt(now.Add(200*time.Millisecond))),
	)
	watch := broker.Middleware{Observe: func(_ context.Context, e broker.Event) {
		fmt.Println(e.Step, string(e.Delivery.Message.Body))
	}}

	_, subscribeErr := bus.Subscribe(ctx, broker.Subscription{Topic: reminders.Name, Group: "mail", Middleware: []broker.Middleware{watch}},
		reminders.Handler(func(_ context.Context, text string) error {
			if text != "at once" {
				text = fmt.Sprint(text, ", on time: ", time.Since(now) >= 200*time.Millisecond)
				stop()
			}
			fmt.Println(text)
			return nil
		}))
	if err = errors.Join(err, subscribeErr); err == nil {
		err = bus.Run(ctx)
	}
	if err != nil {
		fmt.Println(err)
	}
	// Output:
	// expired "too late"
	// at once
	// in a moment, on time: true
}
