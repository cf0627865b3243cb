package otelferry

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/broker"
)

// A carrier shows headers to a propagator. Names match in any case, and as CloudEvents extensions.
type carrier struct{ headers *broker.Headers }

func sameField(header, field string) bool {
	for _, prefix := range []string{"", "ce_", "ce-"} {
		if len(header) == len(prefix)+len(field) && strings.EqualFold(header, prefix+field) {
			return true
		}
	}
	return false
}

func (c carrier) Get(field string) string {
	if value, ok := c.headers.Lookup(field); ok {
		return value
	}
	for name, value := range c.headers.All() {
		if sameField(name, field) {
			return value
		}
	}
	return ""
}

func (c carrier) del(field string) {
	for name := range c.headers.All() {
		if sameField(name, field) {
			c.headers.Del(name)
		}
	}
}

func (c carrier) Set(field, value string) {
	c.del(field)
	c.headers.Add(field, value)
}

func (c carrier) Keys() (names []string) {
	for name := range c.headers.All() {
		names = append(names, name)
	}
	return names
}

func (in *instrumentation) extract(ctx context.Context, m *broker.Message) context.Context {
	return in.propagator.Extract(ctx, carrier{&m.Headers})
}

// inject replaces the message's trace, so that no state of an earlier one is left beside the new.
func (in *instrumentation) inject(ctx context.Context, m *broker.Message) {
	c := carrier{&m.Headers}
	if trace.SpanContextFromContext(ctx).IsValid() {
		c.del("tracestate")
	}
	in.propagator.Inject(ctx, c)
}

// text makes users' bytes fit for an exporter, which may drop a whole batch over one invalid string.
func text(s string) string {
	const limit = 1024
	return strings.ToValidUTF8(s[:min(len(s), limit)], "\uFFFD")
}
