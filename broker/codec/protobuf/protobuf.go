// Package protobuf encodes a topic's values in Protobuf's binary form.
//
// The topic's type is a pointer to a generated message, as in Topic[*shoppb.Order].
// Where the Protobuf runtime would leave a known field zero or cut it short, because
// the writer gave it another type, this codec refuses the message and names the field.
package protobuf

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/codec/internal/format"
)

const contentType = "application/protobuf"

type codec struct{}

var _ format.Codec = codec{}

// New makes a codec, which serves any generated message.
func New() broker.SchemaCodec { return codec{} }

func descriptorOf(t reflect.Type) (protoreflect.MessageDescriptor, error) {
	if t != nil && t.Kind() == reflect.Pointer && t != reflect.TypeFor[*dynamicpb.Message]() {
		if m, generated := reflect.Zero(t).Interface().(proto.Message); generated {
			return m.ProtoReflect().Descriptor(), nil
		}
	}
	return nil, fmt.Errorf("%v is not a pointer to a generated Protobuf message: declare a Topic[*pb.Message]", t)
}

func (codec) Format() broker.SchemaFormat { return broker.ProtobufSchema }

func (codec) Schema(t reflect.Type) (broker.Schema, error) {
	message, err := descriptorOf(t)
	if err != nil {
		return broker.Schema{}, err
	}
	s := broker.Schema{Format: broker.ProtobufSchema, Name: string(message.FullName()), Text: source(message.ParentFile()), ContentType: contentType}
	for _, file := range dependencies(message.ParentFile(), nil) {
		s.References = append(s.References, broker.SchemaReference{Name: file.Path(), Text: source(file)})
	}
	return s, nil
}

func (codec) Encode(_ context.Context, _ string, v any, m *broker.Message) (err error) {
	m.ContentType = contentType
	m.Body, err = write(v)
	return err
}

func write(v any) ([]byte, error) {
	descriptor, err := descriptorOf(reflect.TypeOf(v))
	if err != nil {
		return nil, err
	}
	message := v.(proto.Message)
	if !message.ProtoReflect().IsValid() {
		return nil, errors.New("the message is a nil pointer")
	}
	body, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte{}, message)
	if err != nil {
		if fault := findBadText(message.ProtoReflect()); fault != nil {
			return nil, fault
		}
		return nil, err
	}
	return body, check(body, descriptor, nil)
}

func (codec) Decode(_ context.Context, _ string, m *broker.Message, v any) error {
	if m.Body == nil {
		return format.ErrTombstone
	}
	message, err := allocate(v)
	if err != nil {
		return err
	}
	return read(m.Body, message, nil)
}

// allocate makes the message that v, a pointer to its pointer, is to hold.
func allocate(v any) (proto.Message, error) {
	target := reflect.ValueOf(v).Elem()
	if _, err := descriptorOf(target.Type()); err != nil {
		return nil, err
	}
	target.Set(reflect.New(target.Type().Elem()))
	return target.Interface().(proto.Message), nil
}

func read(body []byte, message proto.Message, written writtenKinds) error {
	if err := check(body, message.ProtoReflect().Descriptor(), written); err != nil {
		return err
	}
	return proto.Unmarshal(body, message)
}
