package contract

import (
	"fmt"
	"maps"
	"math/big"
	"reflect"
	"slices"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"
)

// alternatives rewrites a schema as a choice of schemas with no $ref, allOf, anyOf or oneOf
// at their top. Together they allow all that it does, and perhaps more.
func alternatives(s *jsonschema.Schema, outer []*jsonschema.Schema) []*jsonschema.Schema {
	if s.Bool != nil && !*s.Bool || slices.Contains(outer, s) {
		return nil
	}
	outer = append(slices.Clip(outer), s)
	if s.Ref != nil && s.DraftVersion < 2019 {
		return alternatives(s.Ref, outer)
	}
	choices := [][]*jsonschema.Schema{s.AnyOf, s.OneOf}
	for _, part := range append(slices.Clip(s.AllOf), s.Ref) {
		if part != nil {
			choices = append(choices, []*jsonschema.Schema{part})
		}
	}
	all := []*jsonschema.Schema{s}
	for _, branches := range choices {
		if len(branches) == 0 {
			continue
		}
		var combined []*jsonschema.Schema
		for _, branch := range branches {
			for _, b := range alternatives(branch, outer) {
				for _, a := range all {
					combined = append(combined, merge(a, b))
				}
			}
		}
		all = combined
	}
	return all
}

// merge has the keywords of both schemas, and where both have one, the second's.
func merge(a, b *jsonschema.Schema) *jsonschema.Schema {
	merged := *b
	to, from := reflect.ValueOf(&merged).Elem(), reflect.ValueOf(a).Elem()
	for i := range to.NumField() {
		if to.Field(i).CanSet() && to.Field(i).IsZero() {
			to.Field(i).Set(from.Field(i))
		}
	}
	merged.Required = slices.Concat(a.Required, b.Required)
	merged.Properties = map[string]*jsonschema.Schema{}
	maps.Copy(merged.Properties, a.Properties)
	maps.Copy(merged.Properties, b.Properties)
	return &merged
}

// same reports whether two parts of schemas say the same, annotations aside.
func same(a, b any) bool { return spell(a) == spell(b) }

func spell(part any) string {
	s := speller{numbers: map[*jsonschema.Schema]int{}}
	s.write(reflect.ValueOf(part))
	return s.String()
}

type speller struct {
	strings.Builder
	numbers map[*jsonschema.Schema]int
}

var annotations = []string{"Location", "ID", "Title", "Description", "Default", "Comment", "ReadOnly", "WriteOnly", "Examples", "Deprecated"}

func (s *speller) write(v reflect.Value) {
	if !v.IsValid() || v.IsZero() {
		s.WriteString("-")
		return
	}
	s.WriteString("(")
	defer s.WriteString(")")
	if v.Kind() == reflect.Interface {
		fmt.Fprint(s, v.Elem().Type())
		s.write(v.Elem())
		return
	}
	switch part := v.Interface().(type) {
	case *jsonschema.Schema:
		if number, met := s.numbers[part]; met {
			fmt.Fprintf(s, "#%d", number)
			return
		}
		s.numbers[part] = len(s.numbers)
	case *big.Rat, jsonschema.Regexp:
		fmt.Fprintf(s, "%q", part)
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		s.write(v.Elem())
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() && !slices.Contains(annotations, field.Name) {
				s.write(value)
			}
		}
	case reflect.Slice:
		for i := range v.Len() {
			s.write(v.Index(i))
		}
	case reflect.Map:
		keys := v.MapKeys()
		slices.SortFunc(keys, func(a, b reflect.Value) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		for _, key := range keys {
			s.write(key)
			s.write(v.MapIndex(key))
		}
	case reflect.Func:
	default:
		fmt.Fprintf(s, "%#v", v)
	}
}
