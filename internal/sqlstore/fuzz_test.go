package sqlstore_test

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/internal/sqlstore"
)

func FuzzAStoredEnvelopeRoundTrips(f *testing.F) {
	f.Add("id|source|type|1|key|route|c|d|i|text/plain|name|value|name|", []byte("body"), int64(1893585600), uint32(5))
	f.Add("\x00\xff", []byte{}, int64(-1)<<40, uint32(0))
	f.Fuzz(func(t *testing.T, text string, body []byte, seconds int64, nanos uint32) {
		next := func() (word string) {
			word, text, _ = strings.Cut(text, "|")
			return word
		}
		m := &broker.Message{
			ID: next(), Source: next(), Type: next(), Version: next(), Key: next(), Route: next(),
			CorrelationID: next(), CausationID: next(), IdempotencyKey: next(), ContentType: next(),
			Time: time.Unix(seconds, int64(nanos)).UTC(), ExpiresAt: time.Unix(-seconds, 0).UTC(), Body: append([]byte{}, body...),
		}
		for text != "" {
			m.Headers.Add(next(), next())
		}
		if len(body) == 0 && nanos%2 == 0 {
			m.Body = nil
		}
		stored := sqlstore.Encode(m)
		if got, err := sqlstore.Decode(stored, body); err != nil || !reflect.DeepEqual(got, m) {
			t.Fatalf("got %#v, %v; want %#v", got, err, m)
		}
		for _, damaged := range [][]byte{stored[:int(nanos)%len(stored)], append(stored, 0)} {
			if _, err := sqlstore.Decode(damaged, body); err == nil {
				t.Fatalf("%q was accepted in place of %q", damaged, stored)
			}
		}
	})
}

func FuzzAnyStoredBytesAreReadOrRefused(f *testing.F) {
	empty := sqlstore.Encode(&broker.Message{})
	f.Add(sqlstore.Encode(&broker.Message{ID: "id", Time: time.Unix(1, 2), Body: []byte{}}))
	f.Add(append(empty[:len(empty)-1], "\xff\xff\xff\xff\xff\xff\xff\xff\x7f\x01a\x01b"...)) // it claims 2^63 headers
	f.Add([]byte("\x01\x00\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Fuzz(func(t *testing.T, stored []byte) {
		m, err := sqlstore.Decode(stored, nil)
		if err != nil {
			return
		}
		if again, err := sqlstore.Decode(sqlstore.Encode(m), nil); err != nil || !reflect.DeepEqual(again, m) || stored[0] != 1 {
			t.Fatalf("read as %#v, and once stored again as %#v, %v", m, again, err)
		}
	})
}
