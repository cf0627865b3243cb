// Package format is what the registry needs of a codec, and what the codecs share.
package format

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/ferry/ferry/broker"
)

// The bounds on a JSON or Protobuf body. They hold at publish too, so that nothing is sent that cannot be read.
const (
	MaxDepth  = 100
	MaxValues = 1_000_000
)

// ErrTombstone is every codec's error for a nil body.
var ErrTombstone = errors.New("the message is a tombstone, with no value in it: use a plain Handler to take those")

// Codec is a codec that can work through a registry.
type Codec interface {
	broker.SchemaCodec
	Format() broker.SchemaFormat
	// Writer prepares to register and write values of type t.
	Writer(t reflect.Type) (Writer, error)
	// Reader prepares to read what was written with another schema of the same format.
	Reader(writer broker.Schema) (Read, error)
}

// Read fills in the value that v points to. The index is Protobuf's alone.
type Read func(body []byte, index []int, v any) error

// Writer is a schema as a registry stores it, and the way to write its payloads.
type Writer struct {
	// Documents end with the schema itself. Each follows those that it imports.
	Documents []Document
	// Index is the path to a Protobuf message in its file.
	Index []int
	// Write never returns a nil body without an error.
	Write func(v any) ([]byte, error)
}

// Document is one schema, and the names of those that it refers to directly.
type Document struct {
	Name, Text string
	Imports    []string
}

// Documents lists a JSON-based schema's references and then itself. Given a document's
// parsed text, mentions reports whether it refers to a name.
func Documents(s broker.Schema, mentions func(parsed any, name string) bool) ([]Document, error) {
	var docs []Document
	imported := map[string]bool{}
	for i, source := range append(slices.Clip(s.References), broker.SchemaReference{Text: s.Text}) {
		var parsed any
		if err := json.Unmarshal([]byte(source.Text), &parsed); err != nil {
			return nil, err
		}
		doc, root := Document{Name: source.Name, Text: source.Text}, i == len(s.References)
		for j, other := range s.References {
			if j == i || !mentions(parsed, other.Name) && (!root || imported[other.Name]) {
				continue
			}
			if j > i {
				return nil, fmt.Errorf("the reference %q needs %q, which must come before it", source.Name, other.Name)
			}
			doc.Imports, imported[other.Name] = append(doc.Imports, other.Name), true
		}
		docs = append(docs, doc)
	}
	return docs, nil
}

// FieldError is a fault at one place in a value. It never holds the value, since errors are logged.
type FieldError struct {
	reversed []string
	problem  string
}

// Fault starts an error, for Within to locate.
func Fault(format string, args ...any) *FieldError {
	return &FieldError{problem: fmt.Sprintf(format, args...)}
}

// Within puts the fault under a path of field names.
func (e *FieldError) Within(path ...string) *FieldError {
	for _, name := range slices.Backward(path) {
		e.reversed = append(e.reversed, name)
	}
	return e
}

func (e *FieldError) Error() string {
	if len(e.reversed) == 0 {
		return "the body " + e.problem
	}
	path := slices.Clone(e.reversed)
	slices.Reverse(path)
	return fmt.Sprintf("field %.200q %s", strings.Join(path, "."), e.problem)
}
