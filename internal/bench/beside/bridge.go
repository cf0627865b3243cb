// Package beside holds the middleware of docs/watermill.md, and tests it against Watermill itself.
package beside

import (
	"cmp"
	"context"

	"github.com/ferry/ferry/broker"
)

const uuidHeader = "_watermill_message_uuid"

func fromWatermill(next broker.Handler) broker.Handler {
	return func(ctx context.Context, m *broker.Message) error {
		m.ID = cmp.Or(m.Headers.Get(uuidHeader), m.ID)
		m.Type = cmp.Or(m.Type, m.Headers.Get("name"))
		m.CorrelationID = cmp.Or(m.CorrelationID, m.Headers.Get("correlation_id"))
		m.Source = "" // so that an event is the same whichever library sent it
		return next(ctx, m)
	}
}

func toWatermill(next broker.Publisher) broker.Publisher {
	return broker.PublisherFunc(func(ctx context.Context, topic string, msgs ...*broker.Message) error {
		for _, m := range msgs {
			m.Headers.Set(uuidHeader, m.ID)
			m.Headers.Set("name", m.Type)
			m.Headers.Set("correlation_id", cmp.Or(m.CorrelationID, m.ID))
		}
		return next.Publish(ctx, topic, msgs...)
	})
}

var bridge = broker.Middleware{Publish: toWatermill, Handle: fromWatermill, HandleBatch: broker.EachInBatch(fromWatermill)}
