package rabbit_test

import (
	"context"
	"testing"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

// The engine gives a read a few seconds, and writes no note until one succeeds.
func TestPurgedNoteIsGivenUpOnASlowLink(t *testing.T) {
	t.Parallel()
	h := shared(t)
	far, link := h.proxied(t)
	d := far.driver(shards(1))
	h.sender(d)
	g := h.group(d, h.spec("g"))
	notes := g.(driver.Notebook)
	must(t, notes.WriteNote(h.ctx, "v1."))
	_, err := h.native().QueuePurge(rabbit.NoteQueue(g), false)
	must(t, err)

	link.Delay(100 * time.Millisecond) // all 48 looks would take half a minute
	defer link.Delay(0)
	ctx, cancel := context.WithTimeout(h.ctx, 20*time.Second)
	defer cancel()
	if text, err := notes.ReadNote(ctx); text != "" || err != nil {
		t.Errorf("got %q, %v; want no note", text, err)
	}
}
