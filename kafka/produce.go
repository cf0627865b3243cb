package kafka

import (
	"context"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/ferry/ferry/broker/driver"
)

// A flight is records in the client's form, and its answers for them. Its memory
// is reused once all are confirmed, when the client has let go of them.
type flight struct {
	records []kgo.Record
	headers []kgo.RecordHeader
	text    []byte

	mu      sync.Mutex
	answers kgo.ProduceResults
	landed  chan struct{}
}

var spareFlights = sync.Pool{New: func() any { return new(flight) }}

// produce returns the client's error for each record, or nil if all were confirmed.
func (s *sender) produce(ctx context.Context, records []driver.Record) []error {
	if len(records) == 0 {
		return nil
	}
	f := spareFlights.Get().(*flight)
	f.load(records, s.topicFor)
	// A record's context ending would fail everyone's records in its partition.
	detached, promise := context.WithoutCancel(ctx), f.answer
	for i := range f.records {
		s.d.client.TryProduce(detached, &f.records[i], promise)
	}
	// Flushing under a finished context ends the linger without waiting for others' records.
	finished, finish := context.WithCancel(detached)
	finish()
	_ = s.d.client.Flush(finished)

	select {
	case <-f.landed:
		if f.answers.FirstErr() == nil {
			clear(f.records)
			spareFlights.Put(f)
			return nil
		}
	case <-ctx.Done():
	}
	return f.results(ctx.Err())
}

func (f *flight) load(records []driver.Record, topicFor func(*driver.Record) string) {
	var textSize, headerCount int
	for i := range records {
		textSize += len(records[i].Key)
		headerCount += len(records[i].Headers)
		for _, h := range records[i].Headers {
			textSize += len(h.Value)
		}
	}
	f.records = slices.Grow(f.records[:0], len(records))[:len(records)]
	f.answers, f.landed = slices.Grow(f.answers[:0], len(records)), make(chan struct{})
	// The text is never nil, or an empty header would be sent as a null one.
	headers, text := slices.Grow(f.headers[:0], headerCount), slices.Grow(f.text[:0], textSize+1)
	f.headers, f.text = headers, text
	bytesOf := func(s string) []byte {
		text = append(text, s...)
		return text[len(text)-len(s) : len(text) : len(text)]
	}
	for i := range records {
		r, n := &records[i], &f.records[i]
		n.Topic, n.Value = topicFor(r), r.Body
		if r.Key != "" { // an empty key, unlike none, would be hashed
			n.Key = bytesOf(r.Key)
		}
		for _, h := range r.Headers {
			headers = append(headers, kgo.RecordHeader{Key: h.Name, Value: bytesOf(h.Value)})
		}
		n.Headers = headers[len(headers)-len(r.Headers) : len(headers) : len(headers)]
	}
}

func (f *flight) answer(r *kgo.Record, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.answers = append(f.answers, kgo.ProduceResult{Record: r, Err: err}); len(f.answers) == len(f.records) {
		close(f.landed)
	}
}

// results gives each record its answer, or unanswered.
func (f *flight) results(unanswered error) []error {
	f.mu.Lock()
	defer f.mu.Unlock()
	answers := make(map[*kgo.Record]error, len(f.answers))
	for _, a := range f.answers {
		answers[a.Record] = a.Err
	}
	errs := make([]error, len(f.records))
	for i := range f.records {
		var answered bool
		if errs[i], answered = answers[&f.records[i]]; !answered {
			errs[i] = unanswered
		}
	}
	return errs
}
