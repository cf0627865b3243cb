package otelferry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/ferry/ferry/broker"
)

type metrics struct {
	sent, consumed, steps metric.Int64Counter
	sending, processing   metric.Float64Histogram
}

// newMetrics reports an instrument that cannot be made to OpenTelemetry's handler, and goes on without it.
func newMetrics(meter metric.Meter) metrics {
	counter := func(name, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit("{message}"), metric.WithDescription(description))
		if err != nil {
			otel.Handle(err)
			return noop.Int64Counter{}
		}
		return c
	}
	histogram := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10))
		if err != nil {
			otel.Handle(err)
			return noop.Float64Histogram{}
		}
		return h
	}
	return metrics{
		sent:       counter("messaging.client.sent.messages", "Messages that the bus tried to publish."),
		consumed:   counter("messaging.client.consumed.messages", "Messages given to a handler for a first attempt."),
		steps:      counter("ferry.message.steps", "Messages retried, deferred, discarded, expired, dead-lettered or paused on."),
		sending:    histogram("messaging.client.operation.duration", "Time from a publish to its outcome."),
		processing: histogram("messaging.process.duration", "Time of one attempt."),
	}
}

func (m *metrics) published(ctx context.Context, op *operation, count int, took time.Duration, err error, sent bool) {
	add, record := op.measured(err)
	m.sending.Record(ctx, took.Seconds(), record...)
	if !sent {
		return
	}
	if batch, ok := errors.AsType[*broker.BatchError](err); ok {
		for _, result := range batch.Errs {
			add, _ = op.measured(result)
			m.sent.Add(ctx, 1, add...)
		}
		return
	}
	m.sent.Add(ctx, int64(count), add...)
}

func (m *metrics) processed(ctx context.Context, op *operation, first bool, took time.Duration, err error) {
	if first {
		m.consumed.Add(ctx, 1, op.add...)
	}
	_, record := op.measured(err)
	m.processing.Record(ctx, took.Seconds(), record...)
}
