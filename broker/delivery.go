package broker

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/verdict"
)

// Position is a message's place in the broker: a Partition, an Offset (or -1)
// or the broker's own Ref, and the time it was Stored.
type Position = driver.Position

// Delivery describes one attempt at a message.
type Delivery struct {
	// System names the broker, such as "kafka".
	System       string
	Topic, Group string
	// Attempt counts from 1. Redelivery, shutdown and Defer do not raise it.
	// It starts again when an ordered message moves to another process.
	Attempt  int
	Message  *Message
	Position Position
	// OrderKey is the key whose order the message keeps: its Key as it arrived,
	// or "" if the subscription is Unordered.
	OrderKey string
}

// DeliveryFrom returns the delivery that a handler's context belongs to. Outside
// a handler it returns the zero value.
func DeliveryFrom(ctx context.Context) Delivery {
	if a := attemptFrom(ctx); a != nil {
		return a.delivery
	}
	return Delivery{}
}

// Arrived returns a copy of the message as the broker delivered it, before any
// middleware changed it. It returns nil outside an attempt.
func Arrived(ctx context.Context) *Message {
	a := attemptFrom(ctx)
	if a == nil {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.over {
		return nil
	}
	return new(messageOf(&a.original.Envelope))
}

type attemptKey struct{}

func attemptFrom(ctx context.Context) *attempt {
	a, _ := ctx.Value(attemptKey{}).(*attempt)
	return a
}

// An attempt is a handler's context and message in one allocation. Most handlers
// never wait on their context, so its timer is made only when asked for.
type attempt struct {
	delivery Delivery
	message  Message
	original *engine.Message // valid until over
	arrived  cause
	cause    atomic.Pointer[cause]

	parent   context.Context
	deadline time.Time
	mu       sync.Mutex
	timed    context.Context
	cancel   context.CancelFunc
	over     bool
}

func (a *attempt) Deadline() (time.Time, bool) { return a.deadline, true }
func (a *attempt) Done() <-chan struct{}       { return a.context().Done() }
func (a *attempt) Err() error                  { return a.context().Err() }

func (a *attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	a.mu.Lock()
	timed := a.timed
	a.mu.Unlock()
	if timed != nil { // this is how derived contexts attach without a goroutine
		return timed.Value(key)
	}
	return a.parent.Value(key)
}

func (a *attempt) context() context.Context {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.timed == nil {
		if a.timed, a.cancel = context.WithDeadline(a.parent, a.deadline); a.over {
			a.cancel()
		}
	}
	return a.timed
}

func (a *attempt) end() {
	a.mu.Lock()
	a.over, a.original = true, nil
	cancel := a.cancel
	a.mu.Unlock()
	if cancel != nil {
		cancel()
	}
}

// An adapter gives the engine's messages to a subscription's handler and middleware.
type adapter struct {
	system    string
	id        groupID
	ordered   bool
	handler   Handler
	observers []func(context.Context, Event)
	log       *slog.Logger
}

func newAdapter(system string, id groupID, h Handler, middleware []Middleware, log *slog.Logger) *adapter {
	ad := &adapter{system: system, id: id, handler: h, log: log}
	wrapped := false
	for _, mw := range slices.Backward(middleware) {
		if mw.Handle != nil {
			if !wrapped {
				ad.handler, wrapped = innermost(h), true
			}
			ad.handler = mw.Handle(ad.handler)
		}
		if mw.Observe != nil {
			ad.observers = slices.Insert(ad.observers, 0, mw.Observe)
		}
	}
	return ad
}

// innermost shows middleware a panic as an error, and notes what the middleware made of the message.
func innermost(h Handler) Handler {
	return func(ctx context.Context, m *Message) (err error) {
		defer recoverInto(&err)
		if a := attemptFrom(ctx); a != nil && m != nil {
			a.cause.Store(new(causeOf(m)))
		}
		return h(ctx, m)
	}
}

func recoverInto(err *error) {
	if value := recover(); value != nil {
		*err = verdict.Panicked(value)
	}
}

func (ad *adapter) delivery(m *engine.Message, message *Message) Delivery {
	d := Delivery{ad.system, ad.id.topic, ad.id.group, m.Attempt, message, m.Position, ""}
	if ad.ordered {
		d.OrderKey = m.Key
	}
	return d
}

func (ad *adapter) handle(ctx context.Context, m *engine.Message) (err error) {
	a := &attempt{message: messageOf(&m.Envelope), original: m, parent: ctx, deadline: m.Deadline}
	a.delivery, a.arrived = ad.delivery(m, &a.message), causeOf(&a.message)
	a.cause.Store(&a.arrived)
	defer a.end()
	defer recoverInto(&err)
	if err = ad.handler(a, &a.message); err != nil {
		// An error whose methods panic, as a nil pointer's may, does so here and not in the engine.
		_, _ = err.Error(), verdict.Of(err, nil)
	}
	return err
}

func (ad *adapter) observe(ctx context.Context, e *engine.Event) {
	for _, observer := range ad.observers {
		event := Event{Step(e.Step), ad.delivery(e.Message, new(messageOf(&e.Message.Envelope))), e.Err, e.Delay}
		err := func() (err error) {
			defer recoverInto(&err)
			observer(ctx, event)
			return nil
		}()
		if err != nil {
			ad.log.Error("ferry: a Middleware.Observe failed", "error", err, "stack", verdict.Stack(err))
		}
	}
}
