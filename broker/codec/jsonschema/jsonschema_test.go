package jsonschema_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/codec/internal/codectest"
	"github.com/ferry/ferry/broker/codec/jsonschema"
)

func Example() {
	type Payment struct {
		Cents int64 `json:"cents"`
	}
	payments := broker.Topic[Payment]{Name: "payments", Codec: jsonschema.Must(jsonschema.New(`{
		"type": "object", "required": ["cents"],
		"properties": {"cents": {"type": "integer", "minimum": 1}}
	}`))}

	_, err := payments.Decode(context.Background(), &broker.Message{Body: []byte(`{"cents": -5}`)})
	fmt.Println(err)
	// Output: decoding payments: field "cents" breaks the schema's minimum
}

type order struct {
	Lines []line `json:"lines"`
	Email string `json:"email,omitempty"`
}

type line struct {
	Cents int64 `json:"cents"`
}

var orders = broker.Topic[order]{Name: "orders", Codec: jsonschema.Must(jsonschema.New(
	`{"$id": "https://shop.example/order.json", "type": "object", "required": ["lines"], "properties": {
		"lines": {"type": "array", "items": {"$ref": "line.json"}}, "email": {"format": "email"}}}`,
	broker.SchemaReference{Name: "line.json", Text: `{"required": ["cents"], "properties": {"cents": {"type": "integer", "minimum": 1}}}`},
))}

func TestPublishIsValidated(t *testing.T) {
	m := codectest.Encode(t, orders, order{Lines: []line{{1<<63 - 1}}})
	if got := codectest.Decode(t, orders, m); got.Lines[0].Cents != 1<<63-1 || m.ContentType != "application/json" {
		t.Errorf("got %+v as %s", got, m.ContentType)
	}
	_, err := orders.Encode(t.Context(), order{Lines: []line{{1}, {0}}})
	codectest.Refused(t, err, `"lines.1.cents" breaks the schema's minimum`)
}

func TestBadBodiesAreRefused(t *testing.T) {
	for name, c := range map[string]struct{ body, says string }{
		"missing":     {`{"lines": [{}]}`, `"lines.0.cents" is required`},
		"wrong type":  {`{"lines": [{"cents": "secret"}]}`, `"lines.0.cents" is string, not integer`},
		"format":      {`{"lines": [], "email": "secret"}`, `"email" is not a valid email`},
		"overflow":    {`{"lines": [{"cents": 9223372036854775808}]}`, "cents"},
		"other case":  {`{"lines": [{"cents": 1, "CENTS": -5}]}`, `"lines.0.CENTS" differs only in case`},
		"repeated":    {`{"lines": [{"cents": -5}], "lines": []}`, `"lines" occurs twice`},
		"exponent":    {`{"lines": [{"cents": 1e999999999}]}`, `"lines.0.cents" is a number of over`},
		"long number": {`{"lines": [{"cents": ` + strings.Repeat("9", 100_000) + `}]}`, `"lines.0.cents" is a number of over`},
		"deep":        {`{"x": ` + strings.Repeat("[", 1_000_000), "nested more than 100 deep"},
		"many values": {`{"x": [` + strings.Repeat("[],", 1_000_000) + `0]}`, "limit of 1000000 values"},
		"many faults": {`{"lines": [` + strings.Repeat("{},", 1000) + `{}]}`, "and more"},
		"cut short":   {`{"lines": [{"cents": 1`, `"lines.0" is not JSON`},
		"trailing":    {`{"lines": []} {}`, "goes on after"},
		"not UTF-8":   {"{\"lines\": [], \"x\": \"\xff\"}", "not UTF-8"},
		"null":        {`null`, "the body is null"},
		"empty":       {``, "not JSON"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, err := orders.Decode(t.Context(), &broker.Message{Body: []byte(c.body)})
			codectest.Refused(t, err, c.says)
			if text := fmt.Sprint(err); strings.Contains(text, "secret") || len(text) > 500 {
				t.Errorf("the error quotes the body, or is long: %.600s", text)
			}
		})
	}
}

func TestExponentialValidationIsCutShort(t *testing.T) {
	for _, draft := range []string{"http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"} {
		sums := broker.Topic[any]{Codec: jsonschema.Must(jsonschema.New(`{"$schema": "` + draft + `", "oneOf": [
			{"required": ["add"], "properties": {"of": {"$ref": "#"}}}, {"required": ["mul"], "properties": {"of": {"$ref": "#"}}}]}`))}
		nested := func(depth int) *broker.Message {
			return &broker.Message{Body: []byte(strings.Repeat(`{"mul": 1, "of": `, depth) + `{"add": 1}` + strings.Repeat("}", depth))}
		}
		_, err := sums.Decode(t.Context(), nested(60))
		codectest.Refused(t, err, "steps to validate")
		codectest.Decode(t, sums, nested(5))
	}
}

func TestNoRefIsFetched(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the schema was fetched") }))
	defer server.Close()
	file := filepath.Join(t.TempDir(), "line.json")
	if err := os.WriteFile(file, []byte("{}"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, target := range []string{server.URL + "/line.json", "file://" + file, file} {
		for _, keyword := range []string{"$ref", "$schema"} {
			if _, err := jsonschema.New(fmt.Sprintf(`{%q: %q}`, keyword, target)); err == nil {
				t.Errorf("%s %s was accepted", keyword, target)
			}
		}
	}
}

type audit struct {
	By     string
	Hidden int `json:"id"`
}

type everything struct {
	*audit
	ID      string `json:"id"`
	Small   int8
	Big     uint64 `json:",string"`
	When    time.Time
	Address netip.Addr
	Blob    []byte
	Pair    [2]byte
	Raw     json.RawMessage
	Names   map[int]*string
	Kids    []*everything `json:",omitempty"`
	Skipped chan int      `json:"-"`
}

func TestDerivedSchemaFitsWhatJSONWrites(t *testing.T) {
	topic := broker.Topic[everything]{Codec: jsonschema.Must(jsonschema.For[everything]())}
	full := everything{
		audit: &audit{By: "a"}, Small: -128, Big: 1 << 63, When: time.Now(), Address: netip.IPv6Loopback(), Blob: []byte{1},
		Raw: []byte("[1]"), Names: map[int]*string{1: nil, 2: new("b")}, Kids: []*everything{nil, {}},
	}
	codectest.Encode(t, topic, full)
	body := string(codectest.Encode(t, topic, everything{}).Body)
	for says, edit := range map[string][2]string{
		`"id" is required`:           {`"id":"",`, ``},
		`"Small" breaks`:             {`"Small":0`, `"Small":128`},
		`"Big" is number`:            {`"Big":"0"`, `"Big":0`},
		`"Pair" breaks`:              {`[0,0]`, `[0]`},
		`"When" is not a valid date`: {`0001-01-01T`, ``},
	} {
		_, err := topic.Decode(t.Context(), &broker.Message{Body: []byte(strings.Replace(body, edit[0], edit[1], 1))})
		codectest.Refused(t, err, says)
	}
	if _, err := jsonschema.For[struct{ Done chan int }](); err == nil || !strings.Contains(err.Error(), "field Done") {
		t.Errorf("for a channel: %v", err)
	}
}
