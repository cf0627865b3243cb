// Package codectest holds what the codecs' tests share.
package codectest

import (
	"strings"
	"testing"

	"github.com/ferry/ferry/broker"
)

// Refused checks that an error is permanent and says each of these things.
func Refused(t testing.TB, err error, says ...string) {
	t.Helper()
	if !broker.IsPermanent(err) {
		t.Errorf("got %v, want a permanent error that says %q", err, says)
		return
	}
	for _, text := range says {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("the error does not say %q: %.500v", text, err)
		}
	}
}

// Encode makes a value's message, or fails the test.
func Encode[T any](t testing.TB, topic broker.Topic[T], v T) *broker.Message {
	t.Helper()
	m, err := topic.Encode(t.Context(), v)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// Decode reads a message's value, or fails the test.
func Decode[T any](t testing.TB, topic broker.Topic[T], m *broker.Message) T {
	t.Helper()
	v, err := topic.Decode(t.Context(), m)
	if err != nil {
		t.Fatal(err)
	}
	return v
}
