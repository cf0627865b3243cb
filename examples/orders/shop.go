package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware"
)

// maxCents keeps any realistic total within an int64.
const maxCents = 1e11

// Order is the contract between the shop and its two groups.
type Order struct {
	ID      string `json:"id"`
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
	Card    string `json:"card,omitempty"`
}

func bill(ctx context.Context, o Order) error {
	switch {
	case o.Card == "declined":
		return broker.Permanent(errors.New("the card was declined"))
	case o.Card == "flaky" && broker.DeliveryFrom(ctx).Attempt <= 2:
		return errors.New("the card's bank did not answer")
	}
	return nil
}

func analyse(context.Context, Order) error { return nil }

type shop struct {
	orders broker.Topic[Order]
	run    string // tells this run's orders from those that an interrupted one left
	tally  *tally
	log    *slog.Logger
}

func newShop(topic string, stderr io.Writer) *shop {
	return &shop{
		orders: broker.Topic[Order]{Name: topic, Type: "order.placed", Version: "1", Key: func(o Order) string { return o.Account }},
		run:    rand.Text(), tally: newTally("billing", "analytics"), log: slog.New(slog.NewTextHandler(stderr, nil)),
	}
}

// trade publishes the input, and returns once both groups have dealt with all of it.
func (s *shop) trade(ctx context.Context, url string, input io.Reader) (err error) {
	bus, err := broker.Open(ctx, url, broker.Config{Source: "shop", Provision: true, Logger: s.log, Middleware: []broker.Middleware{
		{Handle: s.skipOtherRuns, Observe: s.tally.observe},
		middleware.Retry(middleware.RetryPolicy{MaxAttempts: 3, Initial: 50 * time.Millisecond}),
		middleware.Idempotent(middleware.IdempotentConfig{Store: middleware.NewMemoryStore(1 << 20), OnDuplicate: s.tally.duplicate}),
	}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, bus.Close()) }()
	for group, work := range map[string]func(context.Context, Order) error{"billing": bill, "analytics": analyse} {
		_, err := bus.Subscribe(ctx, broker.Subscription{Topic: s.orders.Name, Group: group}, s.orders.Handler(s.tally.counting(work)))
		if err != nil {
			return err
		}
	}
	running, stop := context.WithCancel(ctx)
	ran := make(chan error, 1)
	go func() { ran <- bus.Run(running) }()
	if err = s.publish(ctx, bus, input); err == nil {
		err = s.tally.wait(ctx, bus)
	}
	stop()
	return errors.Join(err, <-ran)
}

func (s *shop) publish(ctx context.Context, bus *broker.Bus, input io.Reader) error {
	for l, err := range readOrders(input) {
		if err != nil {
			return err
		}
		if s.tally.read(l); l.malformed != nil {
			s.log.Warn(fmt.Sprintf("line %d is malformed", l.number), "error", l.malformed)
			continue
		}
		m, err := s.orders.Encode(ctx, l.order)
		if err != nil {
			return err
		}
		m.IdempotencyKey, m.CorrelationID = l.order.ID, s.run
		if err := bus.PublishAsync(ctx, s.orders.Name, m, s.tally.published); err != nil {
			return fmt.Errorf("line %d: %w", l.number, err)
		}
	}
	return bus.Flush(ctx)
}

func (s *shop) skipOtherRuns(next broker.Handler) broker.Handler {
	return func(ctx context.Context, m *broker.Message) error {
		if m.CorrelationID != s.run {
			return nil
		}
		return next(ctx, m)
	}
}
