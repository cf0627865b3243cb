package broker

import (
	"iter"
	"slices"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/wire"
)

// Message is a body and its envelope. Every field arrives exactly as it was
// published, though times come back in UTC.
type Message struct {
	// Publish fills in an empty ID and Source. Together they identify the message.
	ID, Source, Type, Version string
	// Key is the unit of ordering. Messages without one have no order.
	Key string
	// Route is a routing key or subject below the topic, such as "eu.created",
	// which Subscription.Filter selects by.
	Route string
	// Publish fills in a zero Time. No handler starts before DeliverAt or after
	// ExpiresAt. A delayed message is outside its key's order.
	Time, DeliverAt, ExpiresAt time.Time
	// A message published inside a handler inherits the CorrelationID of the one
	// being handled, and names it as its cause.
	CorrelationID, CausationID, IdempotencyKey string
	ContentType                                string
	Headers                                    Headers
	// Body is nil for a tombstone, which differs from an empty body.
	Body []byte
}

// Headers are a message's own names and values, which may hold any bytes. Names
// are case-sensitive and may repeat. The zero value is empty, and changing a
// copy never changes the original.
type Headers struct{ list []driver.Header }

// Get returns the first value of a name, or "".
func (h Headers) Get(name string) string {
	value, _ := h.Lookup(name)
	return value
}

// Lookup is Get that tells an empty value from a missing one.
func (h Headers) Lookup(name string) (string, bool) {
	for _, header := range h.list {
		if header.Name == name {
			return header.Value, true
		}
	}
	return "", false
}

// Set makes value the only value of a name.
func (h *Headers) Set(name, value string) {
	h.Del(name)
	h.Add(name, value)
}

// Add appends a value, keeping any others of that name.
func (h *Headers) Add(name, value string) {
	// Clipping forces a new array, which is what keeps copies apart.
	h.list = append(slices.Clip(h.list), driver.Header{Name: name, Value: value})
}

// Del removes every value of a name.
func (h *Headers) Del(name string) {
	named := func(header driver.Header) bool { return header.Name == name }
	if slices.ContainsFunc(h.list, named) {
		h.list = slices.DeleteFunc(slices.Clone(h.list), named)
	}
}

// Len counts the values.
func (h Headers) Len() int { return len(h.list) }

// All yields every name and value. Brokers keep the order only among values of one name.
func (h Headers) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for _, header := range h.list {
			if !yield(header.Name, header.Value) {
				return
			}
		}
	}
}

func (m *Message) envelope() wire.Envelope {
	return wire.Envelope{
		ID: m.ID, Source: m.Source, Type: m.Type, Version: m.Version, Key: m.Key, Route: m.Route,
		Time: m.Time, DeliverAt: m.DeliverAt, ExpiresAt: m.ExpiresAt,
		CorrelationID: m.CorrelationID, CausationID: m.CausationID, IdempotencyKey: m.IdempotencyKey,
		ContentType: m.ContentType, Headers: m.Headers.list, Body: m.Body,
	}
}

// messageOf copies the body, so that nothing a handler does reaches a later attempt or a dead letter.
func messageOf(e *wire.Envelope) *Message {
	m := new(Message)
	m.fill(e, slices.Clone(e.Body))
	return m
}

// fill sets fields one by one, which spares the hot path a copy of the whole.
func (m *Message) fill(e *wire.Envelope, body []byte) {
	m.ID, m.Source, m.Type, m.Version, m.Key, m.Route = e.ID, e.Source, e.Type, e.Version, e.Key, e.Route
	m.Time, m.DeliverAt, m.ExpiresAt = e.Time, e.DeliverAt, e.ExpiresAt
	m.CorrelationID, m.CausationID, m.IdempotencyKey = e.CorrelationID, e.CausationID, e.IdempotencyKey
	m.ContentType, m.Headers, m.Body = e.ContentType, Headers{e.Headers}, body
}
