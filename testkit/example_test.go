package testkit_test

import (
	"context"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/testkit"
)

func Example() {
	// In a _test.go file this is func TestInvoices(t *testing.T).
	_ = func(t *testing.T) {
		orders, invoices := broker.Topic[int]{Name: "orders"}, broker.Topic[int]{Name: "invoices"}
		bus := testkit.New(t)
		bus.Handle(broker.Subscription{Topic: orders.Name, Group: "billing"},
			orders.Handler(func(ctx context.Context, cents int) error { return invoices.Publish(ctx, bus, cents+20) }))

		if err := orders.Publish(t.Context(), bus, 100); err != nil {
			t.Fatal(err)
		}
		testkit.AssertPublished(bus, invoices, 120)
	}
}
