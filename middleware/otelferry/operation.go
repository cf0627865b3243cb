package otelferry

import (
	"slices"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

// maxOperations bounds the cache, for a program that makes up topic names. Past it they are built each time.
const maxOperations = 4096

type operationID struct{ system, name, topic, group string }

// An operation is what all spans and measurements of one kind share. Sorting
// attributes into a set costs more than the measurement itself, so it is done once.
type operation struct {
	spanName string
	attrs    []attribute.KeyValue
	start    []trace.SpanStartOption
	add      []metric.AddOption
	record   []metric.RecordOption
}

func newOperation(id operationID) *operation {
	op := &operation{spanName: id.name + " " + id.topic, attrs: []attribute.KeyValue{
		destination(id.topic), attribute.String("messaging.operation.name", id.name), attribute.String("messaging.operation.type", id.name),
	}}
	if id.system != "" {
		op.attrs = append(op.attrs, system(id.system))
	}
	kind := trace.SpanKindProducer
	if id.group != "" {
		kind, op.attrs = trace.SpanKindConsumer, append(op.attrs, group(id.group))
	}
	op.attrs = slices.Clip(op.attrs)
	set := metric.WithAttributes(op.attrs...)
	op.start = []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(op.attrs...)}
	op.add, op.record = []metric.AddOption{set}, []metric.RecordOption{set}
	return op
}

// measured returns the options for a measurement with this outcome.
func (op *operation) measured(err error) ([]metric.AddOption, []metric.RecordOption) {
	if err == nil {
		return op.add, op.record
	}
	set := metric.WithAttributes(append(op.attrs, errorType(err))...)
	return []metric.AddOption{set}, []metric.RecordOption{set}
}

type operations struct {
	mu    sync.RWMutex
	known map[operationID]*operation
}

func (o *operations) get(id operationID) *operation {
	o.mu.RLock()
	op := o.known[id]
	o.mu.RUnlock()
	if op != nil {
		return op
	}
	op = newOperation(id)
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.known) < maxOperations {
		o.known[id] = op
	}
	return op
}
