package kafka_test

import (
	"context"
	"strings"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/kafka"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/middleware/otelferry"
)

// Kafka lets a header repeat, so a copy could gather one traceparent for each hop.
func TestEveryAttemptAndTheDeadLetterKeepOneTrace(t *testing.T) {
	c, traces := shared(t), sdktrace.NewTracerProvider()
	b := c.bus(kafka.Config{}, broker.Config{Provision: true, Middleware: []broker.Middleware{
		otelferry.Middleware(otelferry.Config{TracerProvider: traces}),
		middleware.Retry(middleware.RetryPolicy{MaxAttempts: 4, Initial: time.Millisecond}),
	}})
	attempts := make(chan trace.TraceID, 4)
	c.run(b, broker.Subscription{}, func(ctx context.Context, _ *broker.Message) error {
		attempts <- trace.SpanContextFromContext(ctx).TraceID()
		return errBusy
	})
	ctx, request := traces.Tracer("test").Start(c.ctx, "request")
	defer request.End()
	check(t, b.Publish(ctx, c.topic, &broker.Message{Key: "k"}))

	want := request.SpanContext().TraceID()
	for i := range cap(attempts) {
		if got := await(t, "an attempt", attempts); got != want {
			t.Errorf("attempt %d is in trace %s, and the request in %s", i+1, got, want)
		}
	}
	for _, topic := range []string{c.topic, c.topic + ".g.dlq"} {
		var parents []string
		for _, h := range c.read(topic, 1)[0].Headers {
			if strings.EqualFold(h.Key, "traceparent") {
				parents = append(parents, string(h.Value))
			}
		}
		if len(parents) != 1 || !strings.Contains(parents[0], want.String()) {
			t.Errorf("the record in %s has the traceparents %q, want one in trace %s", topic, parents, want)
		}
	}
}
