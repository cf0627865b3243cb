package middleware

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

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
	wrapAll := func(_ context.Context, msgs []*broker.Message) ([]*broker.Message, error) {
		wrapped := make([]*broker.Message, len(msgs))
		for i, m := range msgs {
			if wrapped[i] = new(*m); m.Body == nil {
				continue
			}
			if err := layout.wrap(wrapped[i]); err != nil {
				return nil, misfit(len(msgs), i, err)
			}
		}
		return wrapped, nil
	}
	return transform(invalid, wrapAll, func(_ context.Context, m *broker.Message) error { return open(layout, m) })
}

// misfit rejects a whole call, but only the message at fault for good.
func misfit(count, index int, cause error) error {
	errs := slices.Repeat([]error{fmt.Errorf("%w: message %d of the call does not fit the envelope", broker.ErrRejected, index)}, count)
	errs[index] = broker.Permanent(fmt.Errorf("%w: the message does not fit the envelope: %w", broker.ErrRejected, cause))
	return &broker.BatchError{Errs: errs}
}

// open replaces a message with what its body holds. A dead letter's reader gets
// it even if it is malformed or old, since that may be why it is there.
func open(layout Layout, m *broker.Message) error {
	if m.Body == nil {
		return nil
	}
	opened := *m
	err := layout.unwrap(&opened)
	_, letter := broker.FailureOf(m)
	switch {
	case err != nil && letter:
		return nil
	case err != nil:
		return broker.Permanent(fmt.Errorf("reading the envelope: %w", err))
	case !letter && !opened.ExpiresAt.Equal(m.ExpiresAt) && opened.ExpiresAt.Before(time.Now()):
		return broker.Discard(errors.New("the expiry time in the envelope has passed"))
	}
	*m = opened
	return nil
}
