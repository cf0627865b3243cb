package otelferry_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware/otelferry"
)

// A metered bus has a reader with no limit of its own on series.
type metered struct {
	*broker.Bus
	t      *testing.T
	mw     broker.Middleware
	reader *sdkmetric.ManualReader
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newMetered(t *testing.T) *metered {
	m := &metered{t: t, reader: sdkmetric.NewManualReader()}
	m.mw = otelferry.Middleware(otelferry.Config{
		TracerProvider: sdktrace.NewTracerProvider(),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(m.reader), sdkmetric.WithCardinalityLimit(0)),
	})
	m.Bus = m.join()
	return m
}

func (m *metered) join() *broker.Bus {
	bus := must(broker.Open(m.t.Context(), "mem://"+m.t.Name(), broker.Config{
		Source: "test", Provision: true, Middleware: []broker.Middleware{m.mw}, Logger: slog.New(slog.DiscardHandler),
	}))
	m.t.Cleanup(func() { bus.Close() })
	go func() { _ = bus.Run(m.t.Context()) }()
	return bus
}

func (m *metered) publish(messages ...*broker.Message) {
	if err := m.Publish(m.t.Context(), "t", messages...); err != nil {
		m.t.Fatal(err)
	}
}

func (m *metered) collect(name string) metricdata.Aggregation {
	var data metricdata.ResourceMetrics
	if err := m.reader.Collect(m.t.Context(), &data); err != nil {
		m.t.Fatal(err)
	}
	for _, metric := range data.ScopeMetrics[0].Metrics {
		if metric.Name == name {
			return metric.Data
		}
	}
	return metricdata.Sum[int64]{}
}

// expect checks the sum of a metric's series that have the attributes.
func (m *metered) expect(name string, want int64, attrs ...attribute.KeyValue) {
	m.t.Helper()
	var got int64
	for _, point := range m.collect(name).(metricdata.Sum[int64]).DataPoints {
		if _, dropped := point.Attributes.Filter(func(kv attribute.KeyValue) bool { return len(attrs) == 0 || kv != attrs[0] }); len(dropped) == len(attrs) {
			got += point.Value
		}
	}
	if got != want {
		m.t.Errorf("%s%v is %d, want %d", name, attrs, got, want)
	}
}

func TestLatencyRunsFromWhenAMessageWasDueToItsSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMetered(t)
		must(m.Subscribe(t.Context(), broker.Subscription{Topic: "t", Group: "g"}, func(ctx context.Context, message *broker.Message) error {
			time.Sleep(time.Second)
			if message.Key == "retried" && broker.DeliveryFrom(ctx).Attempt == 1 {
				return broker.RetryAfter(errors.New("not yet"), 8*time.Second)
			}
			return nil
		}))
		now := time.Now()
		m.publish(
			&broker.Message{Key: "retried"},                               // 10s
			&broker.Message{Key: "old", Time: now.Add(-time.Minute)},      // 61s
			&broker.Message{Key: "skewed", Time: now.Add(time.Hour)},      // 0s
			&broker.Message{Key: "late", DeliverAt: now.Add(time.Minute)}, // 1s
		)
		time.Sleep(2 * time.Minute)
		if p := m.collect("ferry.message.latency").(metricdata.Histogram[float64]).DataPoints[0]; p.Count != 4 || p.Sum != 72 {
			t.Errorf("%d latencies add up to %vs", p.Count, p.Sum)
		}
	})
}

func TestAMembersStateIsReportedWhileItRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMetered(t)
		release := make(chan struct{})
		subscription := broker.Subscription{Topic: "t", Group: "g"}
		handler := func(ctx context.Context, message *broker.Message) error {
			if message.Key == "bad" {
				return broker.RetryAfter(errors.New("no"), time.Hour)
			}
			<-release
			return nil
		}
		consumer := must(m.Subscribe(t.Context(), subscription, handler))
		m.publish(&broker.Message{Key: "a"}, &broker.Message{Key: "a"}, &broker.Message{Key: "b"}, &broker.Message{Key: "bad"})
		time.Sleep(time.Second)
		m.expect("ferry.member.in_flight", 2, attribute.String("messaging.consumer.group.name", "g"))
		m.expect("ferry.member.held", 4)
		m.expect("ferry.member.failing", 1)
		m.expect("ferry.member.condition", 0)
		m.expect("ferry.member.rebalances", 0)
		close(release)
		time.Sleep(time.Second)

		shards := int64(m.Status()[0].Shards)
		other := must(m.join().Subscribe(t.Context(), subscription, handler))
		time.Sleep(time.Minute)
		m.expect("ferry.member.shards", shards)
		if moved := shards - int64(m.Status()[0].Shards); moved == 0 {
			t.Error("the second member took no shard")
		} else {
			m.expect("ferry.member.rebalances", moved)
		}
		consumer.Pause()
		m.expect("ferry.member.condition", 1, attribute.String("ferry.condition", "paused"))

		if err := errors.Join(consumer.Stop(t.Context()), other.Stop(t.Context())); err != nil {
			t.Fatal(err)
		}
		if points := m.collect("ferry.member.held").(metricdata.Sum[int64]).DataPoints; len(points) > 0 {
			t.Errorf("stopped members still report %v", points)
		}
	})
}

func TestEachMessageOfABatchHasItsSpanAndIsMeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMetered(t)
		traces := make(chan trace.TraceID, 3)
		must(m.SubscribeBatch(t.Context(), broker.Subscription{Topic: "t", Group: "g"}, broker.Batch{}, func(ctx context.Context, batch []*broker.Message) error {
			for _, message := range batch {
				if span := trace.SpanFromContext(broker.ContextFor(ctx, message)); span.IsRecording() && len(batch) == 3 {
					traces <- span.SpanContext().TraceID()
				}
			}
			return nil
		}))
		for range 3 {
			m.publish(&broker.Message{})
		}
		if distinct := map[trace.TraceID]bool{<-traces: true, <-traces: true, <-traces: true}; len(distinct) != 3 {
			t.Errorf("three messages are in the traces %v", distinct)
		}
		m.expect("messaging.client.consumed.messages", 3)
	})
}

func TestMadeUpTopicsMakeABoundedNumberOfSeries(t *testing.T) {
	const bound, topics = 4096, 4200
	m := newMetered(t)
	nowhere := broker.NewPublisher(broker.PublisherFunc(func(context.Context, string, ...*broker.Message) error { return nil }), "test", m.mw)
	for i := range topics {
		if err := nowhere.Publish(t.Context(), fmt.Sprint("t", i), &broker.Message{}); err != nil {
			t.Fatal(err)
		}
	}
	points, counted := m.collect("messaging.client.operation.duration").(metricdata.Histogram[float64]).DataPoints, uint64(0)
	for _, point := range points {
		counted += point.Count
	}
	if len(points) != bound+1 || counted != topics {
		t.Errorf("%d series count %d calls", len(points), counted)
	}
}
