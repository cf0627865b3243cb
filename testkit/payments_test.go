package testkit_test

import (
	"context"
	"flag"
	"fmt"
	"sync"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/testkit"
)

var naive = flag.Bool("naive", false, "let TestEachOrderIsChargedOnce charge without an idempotency key, and fail")

type Payment struct {
	Order string
	Cents int
}

var payments = broker.Topic[Payment]{Name: "payments", Key: func(p Payment) string { return p.Order }}

// A bank stands for a payment provider, which ignores a second charge with the same idempotency key.
type bank struct {
	mu      sync.Mutex
	keys    map[string]bool
	charged map[string]int
}

func newBank() *bank { return &bank{keys: map[string]bool{}, charged: map[string]int{}} }

func (b *bank) Charge(idempotencyKey string, p Payment) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if idempotencyKey == "" || !b.keys[idempotencyKey] {
		b.keys[idempotencyKey] = true
		b.charged[p.Order] += p.Cents
	}
}

func charge(bank *bank) broker.Handler {
	return payments.Handler(func(ctx context.Context, p Payment) error {
		key := broker.DeliveryFrom(ctx).Message.ID
		if *naive {
			key = ""
		}
		bank.Charge(key, p)
		return nil
	})
}

func TestEachOrderIsChargedOnce(t *testing.T) {
	testkit.Simulate(t, 50, func(ctx context.Context, sim *testkit.Sim) error {
		bank, orders := newBank(), []string{"o-1", "o-2", "o-3"}
		sim.Handle(broker.Subscription{Topic: "payments", Group: "billing"}, func(broker.Publisher) broker.Handler {
			return charge(bank)
		})
		for _, order := range orders {
			if err := payments.Publish(ctx, sim, Payment{Order: order, Cents: 500}); err != nil {
				return err
			}
		}
		sim.WaitIdle()
		for _, order := range orders {
			if cents := bank.charged[order]; cents != 500 {
				return fmt.Errorf("%s was charged %d cents, not 500", order, cents)
			}
		}
		return nil
	})
}
