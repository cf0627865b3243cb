package broker

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ferry/ferry/broker/internal/send"
)

// Topic declares a typed contract once, for publishers and handlers alike.
type Topic[T any] struct {
	// Name is the broker's topic. Type and Version are stamped on each message,
	// and several types may share one Name.
	Name, Type, Version string
	// Key, if set, gives a value's ordering key.
	Key func(T) string
	// Codec is JSON if nil.
	Codec Codec
}

// PublishOption sets a field of a typed message after it has been encoded.
type PublishOption func(*Message)

// WithID sets the message's ID. Use it to keep the ID when publishing again after ErrUnknown.
func WithID(id string) PublishOption { return func(m *Message) { m.ID = id } }

// WithRoute sets the message's Route.
func WithRoute(route string) PublishOption { return func(m *Message) { m.Route = route } }

// WithHeader sets one header.
func WithHeader(name, value string) PublishOption {
	return func(m *Message) { m.Headers.Set(name, value) }
}

// WithIdempotencyKey sets the message's IdempotencyKey.
func WithIdempotencyKey(key string) PublishOption {
	return func(m *Message) { m.IdempotencyKey = key }
}

// WithDeliverAt sets the time before which no handler starts.
func WithDeliverAt(t time.Time) PublishOption { return func(m *Message) { m.DeliverAt = t } }

func (t Topic[T]) codec() Codec {
	if t.Codec == nil {
		return jsonCodec{}
	}
	return t.Codec
}

// Publish encodes a value and publishes it.
func (t Topic[T]) Publish(ctx context.Context, p Publisher, v T, opts ...PublishOption) error {
	m, err := t.Encode(ctx, v)
	if err != nil {
		return err
	}
	for _, opt := range opts {
		opt(m)
	}
	return p.Publish(ctx, t.Name, m)
}

// Encode makes a value's message, for publishing in a batch or asynchronously.
// Its error matches ErrRejected.
func (t Topic[T]) Encode(ctx context.Context, v T) (*Message, error) {
	m := &Message{Type: t.Type, Version: t.Version}
	if t.Key != nil {
		m.Key = t.Key(v)
	}
	if err := t.codec().Encode(ctx, t.Name, v, m); err != nil {
		return nil, send.Rejected(permanentByDefault(fmt.Errorf("encoding %T for %s: %w", v, t.Name, err)))
	}
	return m, nil
}

// Decode reads a message's value. It fails permanently on another Type, and on
// a body that cannot be decoded unless the codec gave a verdict of its own. It
// accepts a message with no Type, and any Version.
func (t Topic[T]) Decode(ctx context.Context, m *Message) (T, error) {
	var v, zero T
	if m.Type != "" && t.Type != "" && m.Type != t.Type {
		return zero, Permanent(fmt.Errorf("the message's Type is %.100q, not %q: use Mux for a topic of several types", m.Type, t.Type))
	}
	if err := t.codec().Decode(ctx, t.Name, m, &v); err != nil {
		return zero, permanentByDefault(fmt.Errorf("decoding %s: %w", cmp.Or(t.Type, t.Name), err))
	}
	return v, nil
}

// Handler adapts a typed function. DeliveryFrom gives it the envelope.
func (t Topic[T]) Handler(fn func(context.Context, T) error) Handler {
	return func(ctx context.Context, m *Message) error {
		v, err := t.Decode(ctx, m)
		if err != nil {
			return err
		}
		return fn(ctx, v)
	}
}

// Case is one Type and Version of a Mux, with its handler.
type Case struct {
	kind    kind
	handler Handler
}

type kind struct{ typ, version string }

// On makes the topic's case for a Mux.
func (t Topic[T]) On(fn func(context.Context, T) error) Case {
	return Case{kind{t.Type, t.Version}, t.Handler(fn)}
}

// Mux picks a handler by Type and Version. A case with no Version takes the
// versions that no other does. Anything else goes to fallback, or is dead-lettered
// if that is nil. Mux panics if two cases are the same.
func Mux(fallback Handler, cases ...Case) Handler {
	handlers := make(map[kind]Handler, len(cases))
	for _, c := range cases {
		if _, taken := handlers[c.kind]; taken {
			panic(fmt.Sprintf("ferry: Mux has two cases for Type %q, Version %q", c.kind.typ, c.kind.version))
		}
		handlers[c.kind] = c.handler
	}
	return func(ctx context.Context, m *Message) error {
		h := handlers[kind{m.Type, m.Version}]
		if h == nil {
			h = handlers[kind{m.Type, ""}]
		}
		if h == nil {
			h = fallback
		}
		if h == nil {
			return Permanent(fmt.Errorf("no handler for Type %.100q, Version %.100q: add a case or a fallback to the Mux", m.Type, m.Version))
		}
		return h(ctx, m)
	}
}
