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
	sent, steps                  metric.Int64Counter
	sending, processing, latency metric.Float64Histogram
}

var (
	callBuckets    = []float64{0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10}
	latencyBuckets = []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600}
)

// newMetrics reports an instrument that cannot be made to OpenTelemetry's handler, and goes on without it.
func newMetrics(meter metric.Meter, ops *operations) metrics {
	consumed, err := meter.Int64ObservableCounter("messaging.client.consumed.messages",
		metric.WithUnit("{message}"), metric.WithDescription("Messages given to a handler for a first attempt."))
	if err == nil {
		_, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
			ops.observeConsumed(o, consumed)
			return nil
		}, consumed)
	}
	if err != nil {
		otel.Handle(err)
	}
	counter := func(name, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit("{message}"), metric.WithDescription(description))
		if err != nil {
			otel.Handle(err)
			return noop.Int64Counter{}
		}
		return c
	}
	histogram := func(name, description string, buckets []float64) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), metric.WithExplicitBucketBoundaries(buckets...))
		if err != nil {
			otel.Handle(err)
			return noop.Float64Histogram{}
		}
		return h
	}
	return metrics{
		sent:       counter("messaging.client.sent.messages", "Messages that the bus tried to publish."),
		steps:      counter("ferry.message.steps", "Messages retried, deferred, discarded, expired, dead-lettered or paused on."),
		sending:    histogram("messaging.client.operation.duration", "Time from a publish to its outcome.", callBuckets),
		processing: histogram("messaging.process.duration", "Time of one attempt.", callBuckets),
		latency:    histogram("ferry.message.latency", "Time from a message's creation, or its DeliverAt, to its handler's success.", latencyBuckets),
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

func (m *metrics) processed(ctx context.Context, op *operation, message *broker.Message, began time.Time, err error) {
	took := time.Since(began)
	_, record := op.measured(err)
	m.processing.Record(ctx, took.Seconds(), record...)
	if due := message.Time; err == nil && !due.IsZero() {
		if message.DeliverAt.After(due) {
			due = message.DeliverAt
		}
		// The publisher's clock may be ahead of this one.
		m.latency.Record(ctx, max(began.Sub(due).Seconds()+took.Seconds(), 0), record...)
	}
}
