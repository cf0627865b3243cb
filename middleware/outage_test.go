package middleware_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/testkit"
)

func ExampleBreaker() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://outage", broker.Config{Source: "shop", Provision: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()
	var calls, charged atomic.Int64
	charge := func(context.Context, *broker.Message) error {
		if calls.Add(1) <= 8 {
			return errors.New("the bank is down")
		}
		if charged.Add(1) == 10 {
			stop()
		}
		return nil
	}

	consumer, err := bus.Subscribe(ctx, broker.Subscription{
		Topic: "orders", Group: "billing",
		Middleware: []broker.Middleware{
			middleware.Breaker(broker.Breaker{Cooldown: 100 * time.Millisecond}),
			middleware.RateLimit(200, 10),
		},
	}, charge)

	if err != nil {
		fmt.Println(err)
		return
	}
	consumer.Pause()
	for range 10 {
		err = errors.Join(err, bus.Publish(ctx, "orders", &broker.Message{}))
	}
	consumer.Resume()
	fmt.Println(errors.Join(err, bus.Run(ctx)), charged.Load(), "charged")
	// Output: <nil> 10 charged
}

func TestLimitsThatMakeNoSenseAreRefused(t *testing.T) {
	bus := testkit.New(t)
	for want, s := range map[string]broker.Subscription{
		"positive rate":      {Middleware: []broker.Middleware{middleware.RateLimit(0, 1)}},
		"Burst":              {Middleware: []broker.Middleware{middleware.RateLimit(1, -1)}},
		"2 or more Failures": {Middleware: []broker.Middleware{middleware.Breaker(broker.Breaker{Failures: 1})}},
		"AtMostOnce":         {Middleware: []broker.Middleware{middleware.Breaker(broker.Breaker{})}, AtMostOnce: true},
	} {
		s.Topic, s.Group = "t", "g"
		if _, err := bus.Subscribe(t.Context(), s, func(context.Context, *broker.Message) error { return nil }); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
