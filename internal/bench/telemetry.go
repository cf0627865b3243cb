package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otelmetric "go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware/otelferry"
)

const consumedCounter = "messaging.client.consumed.messages"

// providers samples no trace, and at the end checks that every message was counted.
func (t *trial) providers() otelferry.Config {
	reader := sdkmetric.NewManualReader()
	t.onClose(func() {
		var collected metricdata.ResourceMetrics
		check(reader.Collect(t.ctx, &collected))
		var counted int64
		for _, scope := range collected.ScopeMetrics {
			for _, m := range scope.Metrics {
				if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == consumedCounter {
					counted += sum.DataPoints[0].Value
				}
			}
		}
		if counted != int64(t.count) {
			fail(fmt.Errorf("the metrics counted %d of %d messages", counted, t.count))
		}
	})
	return otelferry.Config{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample())),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)),
		Propagator:     propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{}),
	}
}

func openTraced(t *trial) client {
	return t.ferryClient(t.openBus(otelferry.Middleware(t.providers())), t.subscription(), t.ferryHandler)
}

// openTracedByHand makes the same spans and measurements, with what is constant built once.
func openTracedByHand(t *trial) client {
	cfg, bus := t.providers(), t.openBus()
	tracer, meter := cfg.TracerProvider.Tracer(source), cfg.MeterProvider.Meter(source)
	buckets := otelmetric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	sent, consumed := must(meter.Int64Counter("messaging.client.sent.messages")), must(meter.Int64Counter(consumedCounter))
	sending := must(meter.Float64Histogram("messaging.client.operation.duration", buckets))
	processing := must(meter.Float64Histogram("messaging.process.duration", buckets))
	describe := func(operation string, kind trace.SpanKind, more ...attribute.KeyValue) (string, trace.SpanStartOption, trace.SpanStartOption, otelmetric.MeasurementOption) {
		attrs := append(more, attribute.String("messaging.system", "memory"), attribute.String("messaging.destination.name", t.name),
			attribute.String("messaging.operation.name", operation), attribute.String("messaging.operation.type", operation))
		return operation + " " + t.name, trace.WithSpanKind(kind), trace.WithAttributes(attrs...), otelmetric.WithAttributeSet(attribute.NewSet(attrs...))
	}
	sendName, sendKind, sendAttrs, sendSet := describe("send", trace.SpanKindProducer)
	processName, processKind, processAttrs, processSet := describe("process", trace.SpanKindConsumer, attribute.String("messaging.consumer.group.name", group))

	c := t.ferryClient(bus, t.subscription(), func(ctx context.Context, m *broker.Message) error {
		d := broker.DeliveryFrom(ctx)
		ctx = cfg.Propagator.Extract(ctx, carrier{&m.Headers})
		ctx, span := tracer.Start(ctx, processName, processKind, processAttrs, trace.WithLinks(trace.LinkFromContext(ctx)), trace.WithAttributes(
			attribute.Int("ferry.attempt", d.Attempt), attribute.String("messaging.destination.partition.id", strconv.Itoa(d.Position.Partition))))
		defer span.End()
		began := time.Now()
		t.handle(m.Body)
		consumed.Add(ctx, 1, processSet)
		processing.Record(ctx, time.Since(began).Seconds(), processSet)
		return nil
	})
	c.send = func(e event) {
		m := ferryMessage(e)
		ctx, span := tracer.Start(t.ctx, sendName, sendKind, sendAttrs)
		defer span.End()
		cfg.Propagator.Inject(ctx, carrier{&m.Headers})
		began := time.Now()
		check(bus.Publish(ctx, t.name, m))
		sending.Record(ctx, time.Since(began).Seconds(), sendSet)
		sent.Add(ctx, 1, sendSet)
	}
	return c
}

type carrier struct{ *broker.Headers }

func (c carrier) Keys() (names []string) {
	for name := range c.All() {
		names = append(names, name)
	}
	return names
}
