package middleware

import (
	"context"
	"errors"
	"fmt"

	"github.com/ferry/ferry/broker"
)

// Layout is a way of carrying the envelope inside the body: [StructuredCloudEvents],
// or a [JSONLayout] such as [MetadataPayload] or [FlatData].
type Layout interface {
	check() error
	// wrap and unwrap replace a message's Body and fields, and never write into the Body.
	wrap(m *broker.Message) error
	unwrap(m *broker.Message) error
}

// Envelope writes and reads another layout than the bus's own, CloudEvents binary
// mode. The bus still writes its headers too. A message that does not fit the
// layout is refused at Publish, and dead-lettered with the cause when received.
// Tombstones pass as they are.
//
// List it before middleware that reads the envelope of received messages, such as
// Idempotent or the inbox, and after any that sets fields on published ones.
func Envelope(layout Layout) broker.Middleware {
	invalid := errors.New("middleware.Envelope needs a Layout")
	if layout != nil {
		invalid = layout.check()
	}
	return broker.Middleware{
		Policy: func(p *broker.Policy) { p.Refuse(invalid) },
		Publish: func(next broker.Publisher) broker.Publisher {
			return broker.PublisherFunc(func(ctx context.Context, topic string, msgs ...*broker.Message) error {
				if invalid != nil {
					return broker.Permanent(invalid)
				}
				wrapped := make([]*broker.Message, len(msgs))
				for i, m := range msgs {
					if wrapped[i] = new(*m); m.Body == nil {
						continue
					}
					if err := layout.wrap(wrapped[i]); err != nil {
						return broker.Permanent(fmt.Errorf("message %d does not fit the envelope: %w", i, err))
					}
				}
				return next.Publish(ctx, topic, wrapped...)
			})
		},
		Handle: func(next broker.Handler) broker.Handler {
			return func(ctx context.Context, m *broker.Message) error {
				if m.Body != nil {
					if err := layout.unwrap(m); err != nil {
						return broker.Permanent(fmt.Errorf("reading the envelope: %w", err))
					}
				}
				return next(ctx, m)
			}
		},
	}
}
