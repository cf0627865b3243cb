package view

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ferry/ferry/broker"
)

// Message is a broker.Message, exactly.
type Message struct {
	ID             Text      `json:"id,omitempty"`
	Source         Text      `json:"source,omitempty"`
	Type           Text      `json:"type,omitempty"`
	Version        Text      `json:"version,omitempty"`
	Key            Text      `json:"key,omitempty"`
	Route          Text      `json:"route,omitempty"`
	Time           time.Time `json:"time,omitzero"`
	DeliverAt      time.Time `json:"deliver_at,omitzero"`
	ExpiresAt      time.Time `json:"expires_at,omitzero"`
	CorrelationID  Text      `json:"correlation_id,omitempty"`
	CausationID    Text      `json:"causation_id,omitempty"`
	IdempotencyKey Text      `json:"idempotency_key,omitempty"`
	ContentType    Text      `json:"content_type,omitempty"`
	Headers        Headers   `json:"headers,omitempty"`
	// Body is null for a tombstone.
	Body *Text `json:"body"`
}

// Header is one of a message's own headers.
type Header struct {
	Name  Text `json:"name"`
	Value Text `json:"value"`
}

// Headers are written as a list, since names may repeat. An object is read too.
type Headers []Header

func (h *Headers) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		return decodeStrictly(data, (*[]Header)(h))
	}
	var byName map[string]Text
	err := json.Unmarshal(data, &byName)
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		*h = append(*h, Header{Text(name), byName[name]})
	}
	return err
}

// OfMessage copies a message.
func OfMessage(m *broker.Message) Message {
	v := Message{
		ID: Text(m.ID), Source: Text(m.Source), Type: Text(m.Type), Version: Text(m.Version), Key: Text(m.Key), Route: Text(m.Route),
		Time: m.Time, DeliverAt: m.DeliverAt, ExpiresAt: m.ExpiresAt,
		CorrelationID: Text(m.CorrelationID), CausationID: Text(m.CausationID), IdempotencyKey: Text(m.IdempotencyKey),
		ContentType: Text(m.ContentType),
	}
	for name, value := range m.Headers.All() {
		v.Headers = append(v.Headers, Header{Text(name), Text(value)})
	}
	if m.Body != nil {
		v.Body = new(Text(m.Body))
	}
	return v
}

// ParseMessage reads a Message, in which "json" may stand for the body. It
// passes over what tail and export write beside the message, and refuses anything else.
func ParseMessage(line []byte) (*broker.Message, error) {
	var v struct {
		Message
		V    int
		Body json.RawMessage `json:"body"` // hides the Message's, to tell null from absent
		JSON json.RawMessage

		Topic, Position, Failure, Parked json.RawMessage
	}
	if err := decodeStrictly(line, &v); err != nil {
		return nil, err
	}
	m := &broker.Message{
		ID: string(v.ID), Source: string(v.Source), Type: string(v.Type), Version: string(v.Version), Key: string(v.Key), Route: string(v.Route),
		Time: v.Time, DeliverAt: v.DeliverAt, ExpiresAt: v.ExpiresAt,
		CorrelationID: string(v.CorrelationID), CausationID: string(v.CausationID), IdempotencyKey: string(v.IdempotencyKey),
		ContentType: string(v.ContentType),
	}
	for _, h := range v.Headers {
		m.Headers.Add(string(h.Name), string(h.Value))
	}
	switch {
	case v.V > Version:
		return nil, fmt.Errorf("it is of format %d, and this program reads %d: use a newer one", v.V, Version)
	case (v.Body == nil) == (v.JSON == nil):
		return nil, errors.New(`it needs either "body" (text, or null for a tombstone) or "json" (any value)`)
	case v.JSON != nil:
		m.Body, m.ContentType = v.JSON, cmp.Or(m.ContentType, "application/json")
	case string(v.Body) != "null":
		var body Text
		if err := json.Unmarshal(v.Body, &body); err != nil {
			return nil, err
		}
		m.Body = []byte(body)
	}
	return m, nil
}
