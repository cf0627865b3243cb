package testkit_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/testkit"
)

type (
	Order   struct{ ID string }
	Invoice struct{ Order string }
)

var (
	orders   = broker.Topic[Order]{Name: "orders", Type: "order.placed"}
	invoices = broker.Topic[Invoice]{Name: "invoices", Type: "invoice.issued"}

	errBankDown = errors.New("the bank is down")
)

func billing(bus broker.Publisher) broker.Handler {
	return orders.Handler(func(ctx context.Context, o Order) error {
		if o.ID == "unlucky" {
			return errBankDown
		}
		return invoices.Publish(ctx, bus, Invoice{Order: o.ID})
	})
}

func TestBilling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := testkit.New(t, middleware.Retry(middleware.RetryPolicy{Tiers: []time.Duration{time.Hour, 12 * time.Hour}}))
		bus.Handle(broker.Subscription{Topic: "orders", Group: "billing"}, billing(bus))

		for _, id := range []string{"unlucky", "o-1"} {
			if err := orders.Publish(t.Context(), bus, Order{ID: id}); err != nil {
				t.Fatal(err)
			}
		}

		testkit.AssertPublished(bus, invoices, Invoice{Order: "o-1"})
		bus.AssertDeadLettered(errBankDown) // 13 hours later, at once
	})
}

func TestWaitIdleFollowsAsynchronousChainsOnTheRealClock(t *testing.T) {
	bus := testkit.New(t, middleware.Envelope(middleware.FlatData()))
	hops := broker.Topic[int]{Name: "hops", Type: "hop"}
	bus.Handle(broker.Subscription{Topic: "hops", Group: "g"}, hops.Handler(func(ctx context.Context, n int) error {
		m, err := hops.Encode(ctx, n+1)
		if err != nil || n == 200 {
			return err
		}
		return bus.PublishAsync(ctx, "hops", m, nil)
	}))
	if err := hops.Publish(t.Context(), bus, 1); err != nil {
		t.Fatal(err)
	}
	if got := testkit.Values(bus, hops); len(got) != 200 || got[199] != 200 {
		t.Errorf("got %v", got)
	}
}

// A spy takes the failures that a test provokes on purpose.
type spy struct {
	testing.TB
	failures string
}

func (s *spy) Errorf(format string, args ...any) { s.failures += fmt.Sprintf(format, args...) }

func (s *spy) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func TestFailuresSayWhatHappened(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, done := &spy{TB: t}, make(chan struct{})
		go func() {
			defer close(done)
			bus := testkit.New(s)
			bus.Handle(broker.Subscription{Topic: "orders", Group: "billing"}, billing(bus))
			_ = orders.Publish(t.Context(), bus, Order{ID: "unlucky"})
			testkit.AssertPublished(bus, orders, Order{ID: "other"})
			bus.AssertDeadLettered(context.Canceled)
			bus.Handle(broker.Subscription{Topic: "orders", Group: "stuck"}, func(context.Context, *broker.Message) error {
				return broker.Defer(errBankDown, time.Hour)
			})
			bus.WaitIdle()
		}()
		<-done
		for _, want := range []string{"{ID:unlucky}", "missing: context canceled", "after 5 attempts: the bank is down", `group "stuck" on "orders" has 1`} {
			if !strings.Contains(s.failures, want) {
				t.Errorf("%q is not in:\n%s", want, s.failures)
			}
		}
	})
}
