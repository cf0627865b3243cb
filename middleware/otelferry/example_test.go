package otelferry_test

import (
	"context"
	"fmt"
	"time"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/middleware/otelferry"
)

func ExampleMiddleware() {
	ctx := context.Background()
	shared := []broker.Middleware{
		otelferry.Middleware(otelferry.Config{}),
		middleware.Envelope(middleware.MetadataPayload()), // only if your topics use another layout
		middleware.Idempotent(middleware.IdempotentConfig{Store: middleware.NewMemoryStore(100_000)}),
		middleware.Retry(middleware.RetryPolicy{MaxAttempts: 3, Initial: time.Second, Max: time.Minute}),
		middleware.DeadLetter(middleware.DeadLetterPolicy{Topic: "orders-failed"}),
	}
	bus, err := broker.Open(ctx, "mem://shop", broker.Config{Source: "shop", Provision: true, Middleware: shared})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()
	fmt.Println(bus.Publish(ctx, "orders", &broker.Message{Type: "order.placed", Body: []byte(`{"cents": 1250}`)}))
	// Output: <nil>
}
