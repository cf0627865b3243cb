package broker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"

	"github.com/ferry/ferry/broker/internal/verdict"
)

// Codec turns a Topic's values into messages and back. Its errors are permanent
// unless they carry a verdict, such as Defer while a schema registry is down.
type Codec interface {
	// Encode sets the message's Body and ContentType from the value v.
	Encode(ctx context.Context, topic string, v any, m *Message) error
	// Decode fills in v, which is a pointer to the value.
	Decode(ctx context.Context, topic string, m *Message, v any) error
}

func permanentByDefault(err error) error {
	if verdict.Has(err) {
		return err
	}
	return Permanent(err)
}

type jsonCodec struct{}

func (jsonCodec) Encode(_ context.Context, _ string, v any, m *Message) (err error) {
	m.ContentType = "application/json"
	m.Body, err = json.Marshal(v)
	return err
}

func (jsonCodec) Decode(_ context.Context, _ string, m *Message, v any) error {
	if m.Body == nil {
		return errors.New("the message is a tombstone, with no JSON in it: use a plain Handler to take those")
	}
	return json.Unmarshal(bytes.TrimPrefix(m.Body, []byte("\uFEFF")), v)
}
