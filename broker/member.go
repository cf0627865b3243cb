package broker

import (
	"context"
	"log/slog"
	"sync"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/verdict"
)

// Member is a running subscription, as Middleware.Run sees it.
type Member struct {
	Topic, Group string
	// Logger is the bus's, with the topic and group added.
	Logger *slog.Logger

	consumer *Consumer
}

// Redrive handles a message that was kept outside the broker as if it had just
// arrived: on the subscription's workers, through all of its middleware, with
// its retries and dead-lettering. Order is up to the caller. It returns nil where
// a delivery would have been acknowledged.
//
// The context must derive from that of Middleware.Run. Its values reach Handle,
// Observe and Policy.Park, and its end lets a running attempt finish, as a drain does.
func (m Member) Redrive(ctx context.Context, message *Message, from Position) error {
	r := m.consumer.bus.layout.Encode(new(message.envelope()))
	d := driver.Delivery{Key: r.Key, Route: r.Route, Headers: r.Headers, Body: r.Body, Position: from}
	return m.consumer.id.wrap(m.consumer.engine.Replay(ctx, d))
}

// beside runs every Middleware.Run until it returns.
func (m Member) beside(middleware []Middleware) func(context.Context) {
	return func(ctx context.Context) {
		var running sync.WaitGroup
		for _, mw := range middleware {
			if mw.Run != nil {
				running.Go(func() { m.run(ctx, mw) })
			}
		}
		running.Wait()
	}
}

func (m Member) run(ctx context.Context, mw Middleware) {
	var err error
	defer func() {
		if err != nil {
			m.Logger.Error("ferry: a Middleware.Run failed", "error", err, "stack", verdict.Stack(err))
		}
	}()
	defer recoverInto(&err)
	mw.Run(ctx, m)
}
