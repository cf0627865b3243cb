package asyncapi_test

import (
	"bytes"
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/codec/asyncapi"
)

var service = asyncapi.Config{Title: "Billing", Version: "1", Protocol: "kafka"}

// described is a codec that only has a schema.
type described struct {
	broker.Codec
	schema broker.Schema
}

func (d described) Schema(reflect.Type) (broker.Schema, error) { return d.schema, nil }

func sendsSchema(format broker.SchemaFormat, text string, references ...broker.SchemaReference) asyncapi.Operation {
	return asyncapi.Sends(broker.Topic[int]{Name: "t", Type: "m", Codec: described{schema: broker.Schema{Format: format, Text: text, References: references}}})
}

// at generates a document and returns the JSON at a path in it.
func at(t *testing.T, cfg asyncapi.Config, path string, operations ...asyncapi.Operation) string {
	t.Helper()
	text, err := asyncapi.Generate(cfg, operations...)
	if err != nil {
		t.Fatal(err)
	}
	for key := range strings.SplitSeq(path, "/") {
		var members map[string]json.RawMessage
		if err := json.Unmarshal(text, &members); err != nil {
			t.Fatalf("no %s in %s: %v", key, path, err)
		}
		text = members[key]
	}
	return strings.Join(strings.Fields(string(text)), "")
}

func expect(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestOperations(t *testing.T) {
	latest := broker.Topic[int]{Name: "orders", Type: "order.placed", Version: "2",
		Previous: broker.Upcast(orders, func(context.Context, Order) (int, error) { return 0, nil })}
	opaque := broker.Topic[int]{Name: "orders", Type: "order/scanned", Codec: struct{ broker.Codec }{}}
	sub := broker.Subscription{Topic: "orders", Group: "eu", Unordered: true, Filter: []string{"eu.>"}}
	operations := []asyncapi.Operation{asyncapi.Sends(latest), asyncapi.Receives(sub, opaque), asyncapi.Receives(sub, latest), asyncapi.Sends(latest)}

	const ref = `{"$ref":"#/channels/orders/messages/`
	expect(t, at(t, service, "operations/send:orders/messages", operations...), `[`+ref+`order.placed.v2"}]`)
	received := at(t, service, "operations/receive:orders:eu/messages", operations...)
	if !strings.HasPrefix(received, `[`+ref+`order.placed.v1"},`+ref+`order.placed.v2"},`+ref+`order_scanned-`) {
		t.Errorf("the group receives %s", received)
	}
	expect(t, at(t, service, "operations/receive:orders:eu/x-ferry-group", operations...), `{"name":"eu","ordered":false,"atMostOnce":false,"filter":["eu.>"]}`)
	expect(t, at(t, service, "channels/orders/messages/order.placed.v1/payload/schema/required", operations...), `["account","cents"]`)
	onNATS := asyncapi.Config{Title: "Billing", Version: "1", Protocol: "nats"}
	expect(t, at(t, onNATS, "channels/orders/messages/order.placed.v1/headers/properties/ce-dataversion/const", operations...), `"1"`)

	forwards, _ := asyncapi.Generate(service, operations...)
	slices.Reverse(operations)
	if backwards, _ := asyncapi.Generate(service, operations...); !bytes.Equal(forwards, backwards) {
		t.Error("the order of declarations changes the document")
	}
}

func TestPayloadsNeedNoOtherFile(t *testing.T) {
	const path, here = "channels/t/messages/m/payload/", "#/channels/t/messages/m/payload/schema"
	bundled := sendsSchema(broker.JSONSchema, `{"$id": "https://example.com/a/order.json", "$schema": "https://json-schema.org/draft/2020-12/schema",
		"properties": {"default": {"$ref": "#"}, "total": {"$ref": "money.json#/$defs/n"}},
		"const": {"$ref": "data"}, "maximum": 9223372036854775807}`,
		broker.SchemaReference{Name: "https://example.com/a/money.json", Text: `{"$defs": {"n": {"items": [{"$ref": "#/$defs/n"}]}}}`})
	expect(t, at(t, service, path+"schemaFormat", bundled), `"application/schema+json;version=2020-12"`)
	expect(t, at(t, service, path+"schema/properties/default/$ref", bundled), `"`+here+`"`)
	expect(t, at(t, service, path+"schema/const/$ref", bundled), `"data"`)
	expect(t, at(t, service, path+"schema/maximum", bundled), "9223372036854775807")
	total := at(t, service, path+"schema/properties/total/$ref", bundled)
	expect(t, at(t, service, strings.Trim(total, `"#/`), bundled), `{"items":[{"$ref":`+total+`}]}`)

	avro := sendsSchema(broker.AvroSchema, `{"type": "record", "name": "shop.Order", "fields": [
		{"name": "a", "type": ["null", "Money"], "default": "Money"}, {"name": "b", "type": "shop.Money"}]}`,
		broker.SchemaReference{Name: "shop.Money", Text: `{"type": "fixed", "name": "shop.Money", "size": 8}`})
	expect(t, at(t, service, path+"schema/fields", avro),
		`[{"default":"Money","name":"a","type":["null",{"name":"Money","namespace":"shop","size":8,"type":"fixed"}]},{"name":"b","type":"shop.Money"}]`)

	proto := sendsSchema(broker.ProtobufSchema, `syntax = "proto3";`, broker.SchemaReference{Name: "money.proto", Text: "text"})
	expect(t, at(t, service, path+"x-ferry-imports", proto), `{"money.proto":"text"}`)
	expect(t, at(t, service, path+"schemaFormat", proto), `"application/vnd.google.protobuf;version=3"`)
}

func TestRefusals(t *testing.T) {
	unordered := billing
	unordered.Unordered = true
	for want, operations := range map[string][]asyncapi.Operation{
		`"order.placed.v1" is declared twice`: {asyncapi.Sends(orders), asyncapi.Sends(broker.Topic[int]{Name: "orders", Type: "order.placed", Version: "1"})},
		`group "billing" is declared twice`:   {asyncapi.Receives(billing, orders), asyncapi.Receives(unordered, orders)},
		`its subscription is to "orders"`:     {asyncapi.Receives(billing, invoices)},
		"Group":                               {asyncapi.Receives(broker.Subscription{Topic: "orders"}, orders)},
		"Name":                                {{}},
		"is not JSON":                         {sendsSchema(broker.AvroSchema, "{")},
		`format "XSD"`:                        {sendsSchema("XSD", "<a/>")},
		`"other.json" cannot be followed`:     {sendsSchema(broker.JSONSchema, `{"$ref": "other.json"}`)},
	} {
		if _, err := asyncapi.Generate(service, operations...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
	for want, cfg := range map[string]asyncapi.Config{
		"Title":    {Protocol: "kafka"},
		"Protocol": {Title: "a", Version: "1", Protocol: "kafka://a:secret@b"},
		"Host":     {Title: "a", Version: "1", Protocol: "kafka", Host: "a:secret@b"},
	} {
		if _, err := asyncapi.Generate(cfg); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
}
