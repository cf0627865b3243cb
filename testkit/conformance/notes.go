package conformance

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/ferry/ferry/broker/driver"
)

// A group's note is shared by its members, survives being read, and is the last one written.
func noteIsShared(e *env) {
	open := func() driver.Notebook {
		d := e.h.Open(e.T)
		g, err := d.Group(e.Context(), driver.GroupSpec{
			Topic: e.topic, Name: e.group, Create: true, Concurrency: 1, Window: 16, WindowBytes: 1 << 20,
			Timeout: time.Minute, Hold: time.Minute, Drain: time.Minute, Logger: e.log,
		})
		e.must(err)
		e.Cleanup(func() {
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			defer cancel()
			e.must(errors.Join(g.Close(ctx), d.Close(ctx)))
		})
		notes, ok := g.(driver.Notebook)
		if !ok {
			e.Fatal("the Group is no driver.Notebook, so a message that kills the process would loop for ever")
		}
		return notes
	}
	first, second := open(), open()
	if _, err := first.ReadNote(e.Context()); errors.Is(err, driver.ErrUnsupported) {
		e.Skip("the driver declares that this set-up keeps no note: ", err)
	}
	for _, text := range []string{"", "v1.Aa0-_", strings.Repeat("x", first.NoteSize()), "v1."} {
		if text != "" {
			e.must(first.WriteNote(e.Context(), text))
		}
		for range 3 {
			got, err := second.ReadNote(e.Context())
			if e.must(err); got != text {
				e.Fatalf("another member read the note %.20q, not %.20q", got, text)
			}
		}
		first, second = second, first
	}
	// A reader that found nothing would write a note without the others' marks.
	var readers sync.WaitGroup
	for _, member := range []driver.Notebook{first, second} {
		readers.Go(func() {
			for range 15 {
				if got, err := member.ReadNote(e.Context()); got != "v1." || err != nil {
					e.Errorf("while another member was reading, the note was %q: %v", got, err)
					return
				}
			}
		})
	}
	readers.Wait()
}
