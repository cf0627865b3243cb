package broker

import (
	"fmt"
	"reflect"

	"github.com/ferry/ferry/broker/internal/typeschema"
)

// SchemaFormat is a schema language, by a schema registry's name for it.
type SchemaFormat string

// The languages of Ferry's own codecs.
const (
	JSONSchema     SchemaFormat = "JSON"
	AvroSchema     SchemaFormat = "AVRO"
	ProtobufSchema SchemaFormat = "PROTOBUF"
)

// Schema describes the bodies of a topic's messages.
type Schema struct {
	Format SchemaFormat
	// Name is the full name of the Avro record or Protobuf message, or the JSON Schema's title.
	Name string
	// Text is the schema's source: JSON, or a .proto file.
	Text string
	// ContentType is what the codec stamps on a message.
	ContentType string
	// References are all the schemas that Text needs, each after those that it needs itself.
	References []SchemaReference
}

// SchemaReference is a schema that another one refers to.
type SchemaReference struct {
	// Name is what the other calls it: an Avro full name, a Protobuf import path, or a JSON Schema $ref.
	Name string
	Text string
}

// SchemaCodec is a Codec that can describe what it writes, for contract checks and generated documents.
type SchemaCodec interface {
	Codec
	// Schema describes the encoding of values of type t. It contacts nothing.
	Schema(t reflect.Type) (Schema, error)
}

// Schema describes the topic's bodies. For the default codec that is a JSON Schema
// (draft 7) of what encoding/json writes for T, in which a field is required unless it
// is omitempty or omitzero. The error matches ErrUnsupported if the codec is no SchemaCodec.
func (t Topic[T]) Schema() (Schema, error) {
	codec, describes := t.codec().(SchemaCodec)
	if !describes {
		return Schema{}, fmt.Errorf("ferry: the codec of %s, %T, has no Schema method: %w", t.Name, t.Codec, ErrUnsupported)
	}
	s, err := codec.Schema(reflect.TypeFor[T]())
	if err != nil {
		return Schema{}, fmt.Errorf("ferry: the schema of %s: %w", t.Name, err)
	}
	return s, nil
}

func (jsonCodec) Schema(t reflect.Type) (Schema, error) {
	title, text, err := typeschema.Of(t)
	return Schema{Format: JSONSchema, Name: title, Text: text, ContentType: "application/json"}, err
}
