package otelferry_test

import (
	"context"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/middleware/otelferry"
)

// BenchmarkUnsampledAttempt repeats the middleware's work inside one real attempt, without the engine's.
func BenchmarkUnsampledAttempt(b *testing.B) {
	mw := otelferry.Middleware(otelferry.Config{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample())),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader())),
	})
	bus, err := broker.Open(b.Context(), "mem://bench", broker.Config{Source: "bench", Provision: true})
	if err != nil {
		b.Fatal(err)
	}
	defer bus.Close()
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	handle := mw.Handle(func(context.Context, *broker.Message) error { return nil })
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "orders", Group: "billing"}, func(ctx context.Context, m *broker.Message) error {
		defer stop()
		b.ReportAllocs()
		for b.Loop() {
			_ = handle(ctx, m)
		}
		return nil
	})
	if err != nil {
		b.Fatal(err)
	}
	m := &broker.Message{}
	m.Headers.Set("traceparent", "00-"+foreignTrace+"-0123456789abcdef-00")
	if err := bus.Publish(ctx, "orders", m); err != nil {
		b.Fatal(err)
	}
	if err := bus.Run(ctx); err != nil {
		b.Fatal(err)
	}
}
