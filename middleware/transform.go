package middleware

import (
	"context"

	"github.com/ferry/ferry/broker"
)

// transform is middleware that rewrites messages on their way out, and undoes that
// for each attempt. If invalid is not nil, it refuses to publish or subscribe.
func transform(
	invalid error,
	out func(context.Context, []*broker.Message) ([]*broker.Message, error),
	in func(context.Context, *broker.Message) error,
) broker.Middleware {
	handle := func(next broker.Handler) broker.Handler {
		return func(ctx context.Context, m *broker.Message) error {
			if err := in(ctx, m); err != nil {
				return err
			}
			return next(ctx, m)
		}
	}
	return broker.Middleware{
		Policy: func(p *broker.Policy) { p.Refuse(invalid) },
		Publish: func(next broker.Publisher) broker.Publisher {
			return broker.PublisherFunc(func(ctx context.Context, topic string, msgs ...*broker.Message) error {
				if invalid != nil {
					return broker.Permanent(invalid)
				}
				rewritten, err := out(ctx, msgs)
				if err != nil {
					return err
				}
				return next.Publish(ctx, topic, rewritten...)
			})
		},
		Handle: handle, HandleBatch: broker.EachInBatch(handle),
	}
}
