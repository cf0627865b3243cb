package broker_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/ferry/ferry/broker"
)

func TestTheLogDoesNotCallAParkedMessageDeadLettered(t *testing.T) {
	t.Parallel()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var logged strings.Builder
	park := broker.Middleware{Policy: func(p *broker.Policy) {
		p.Park = func(context.Context, *broker.Message, broker.Failure) error { return nil }
	}, Observe: func(context.Context, broker.Event) { stop() }}
	bus, err := broker.Open(ctx, "mem://parked-log", broker.Config{
		Source: "test", Provision: true, Middleware: []broker.Middleware{park}, Logger: slog.New(slog.NewTextHandler(&logged, nil)),
	})
	if err != nil {
		t.Fatal(err)
	}
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "orders", Group: "billing"},
		func(context.Context, *broker.Message) error { return broker.Permanent(errors.New("no")) })
	if err := errors.Join(err, bus.Publish(ctx, "orders", &broker.Message{})); err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(bus.Run(ctx), bus.Close()); err != nil {
		t.Fatal(err)
	}
	if text := logged.String(); !strings.Contains(text, "message parked") || strings.Contains(text, "dead-lettered") {
		t.Errorf("logged %s", text)
	}
}
