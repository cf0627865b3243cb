package wire

import (
	"strings"
	"testing"

	"github.com/ferry/ferry/broker/driver"
)

func TestAStructuredEventHasNoHeaderOfBinaryMode(t *testing.T) {
	layout := NewLayout(driver.Binding{Prefix: "ce_", ContentType: "content-type", NativeKey: true, NativeNil: true, Repeats: true})
	sent := Envelope{ID: "1", Source: "s", Type: "t", Route: "eu", ContentType: "application/cloudevents+json", Body: []byte("{}")}
	record := layout.Encode(&sent)
	for _, h := range record.Headers {
		if h.Name != "content-type" && !strings.HasPrefix(h.Name, "ce-") {
			t.Errorf("it has the header %s", h.Name)
		}
	}
	var got Received
	layout.Decode("t", &driver.Delivery{Headers: record.Headers, Body: record.Body}, &got)
	if got.ID != sent.ID || got.Type != sent.Type || got.Route != sent.Route || got.ContentType != sent.ContentType || len(got.Headers) > 0 {
		t.Errorf("it reads back as %+v", got)
	}
}
