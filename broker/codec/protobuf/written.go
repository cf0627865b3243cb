package protobuf

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/ferry/ferry/broker/codec/internal/format"
)

// writtenKinds are the types that a writer's schema gives its scalar fields. Numbers of several types share
// a wire type, so only the schema can tell that a sint64 of 250 is no int64 of 500. Without a registry it is nil.
type writtenKinds map[fieldKey]protoreflect.Kind

type fieldKey struct {
	message protoreflect.FullName
	number  protowire.Number
}

func (w writtenKinds) add(scope protoreflect.FullName, messages []*descriptorpb.DescriptorProto) {
	for _, m := range messages {
		name := scope.Append(protoreflect.Name(m.GetName()))
		for _, f := range m.GetField() {
			if f.Type != nil { // source that is not linked does not say whether a name is an enum or a message
				w[fieldKey{name, protowire.Number(f.GetNumber())}] = protoreflect.Kind(f.GetType())
			}
		}
		w.add(name, m.GetNestedType())
	}
}

// An encoding is a way to read a number's bits.
type encoding int

const (
	notNumeric encoding = iota
	signed
	unsigned
	zigzag
	floating
)

func encodingOf(kind protoreflect.Kind) encoding {
	switch kind {
	case protoreflect.Int32Kind, protoreflect.Int64Kind, protoreflect.Sfixed32Kind, protoreflect.Sfixed64Kind, protoreflect.EnumKind:
		return signed
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind, protoreflect.BoolKind:
		return unsigned
	case protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return zigzag
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		return floating
	}
	return notNumeric
}

// misread faults an encoded value that the reader's field would take for another than its writer meant.
func (w writtenKinds) misread(field protoreflect.FieldDescriptor, wire protowire.Type, value []byte) *format.FieldError {
	if w == nil || field == nil {
		return nil
	}
	kind, known := w[fieldKey{field.ContainingMessage().FullName(), field.Number()}]
	from, to := encodingOf(kind), encodingOf(field.Kind())
	if !known || from == to {
		return nil
	}
	if from == signed && to == unsigned || from == unsigned && to == signed {
		topBit := value[len(value)-1]&0x80 != 0
		if wire == protowire.VarintType {
			v, _ := protowire.ConsumeVarint(value)
			topBit = int64(v) < 0
		}
		if !topBit {
			return nil
		}
	}
	return format.Fault("was written as %s, and would be another value as %s", kind, field.Kind())
}
