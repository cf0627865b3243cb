package rabbit_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

func TestEveryLateReaderGetsEachDeadLetterOnce(t *testing.T) {
	t.Parallel()
	const letters = 600 // more than one batch
	h := shared(t)
	d := h.driver(shards(1))
	s, err := d.Topic(h.ctx, driver.TopicSpec{Name: h.topic, Create: true, DeadLetters: true})
	must(t, err)
	for i := range letters {
		h.fill(s, i, i+1)
	}

	// Members that start together must not each copy the letters.
	var starting sync.WaitGroup
	for _, member := range []*rabbit.Driver{d, d, h.driver(shards(1))} {
		starting.Go(func() {
			if _, err := member.Group(h.ctx, h.spec("alerts")); err != nil {
				t.Error(err)
			}
		})
	}
	starting.Wait()
	h.fill(s, letters, letters+1)

	redrive := h.spec("redrive")
	redrive.Inspect, redrive.Unordered, redrive.Create = true, true, false
	for _, spec := range []driver.GroupSpec{h.spec("alerts"), redrive} {
		l := h.accept(h.join(h.group(d, spec)))
		for i := range letters + 1 {
			got := h.fetch(l, 1)[0]
			if string(got.Body) != fmt.Sprint(i) {
				t.Fatalf("%s: delivery %d is letter %s", spec.Name, i, got.Body)
			}
			must(t, l.Ack(h.ctx, []driver.Receipt{got.Receipt}))
		}
	}
}

func TestDelayedRecordWaitsForAFullQueue(t *testing.T) {
	t.Parallel()
	h := shared(t)
	d := h.driver(shards(1), func(c *rabbit.Config) { c.MaxLength, c.RetryTiers = 1, []time.Duration{time.Second, time.Hour} })
	g, s := h.group(d, h.spec("g")), h.sender(d)
	ahead := 0
	for s.Send(h.ctx, []driver.Record{{}}) == nil {
		ahead++
	}
	private, err := d.Private(h.ctx, h.spec("g"))
	must(t, err)
	sent := time.Now()
	if errs := private.Send(h.ctx, []driver.Record{{Body: []byte("delayed"), Delay: time.Minute}}); errs != nil {
		t.Fatal(errs)
	}
	n, tier := h.native(), "ferry.v1:"+h.topic+":g:wait:1000"
	eventually(t, "the record to expire", func() bool { return n.inspect(tier).Messages == 0 })
	if waited := time.Since(sent); waited < time.Second {
		t.Errorf("it waited only %v", waited)
	}

	l := h.accept(h.join(g))
	for range ahead + 2 {
		got := h.fetch(l, 1)[0]
		if string(got.Body) == "delayed" {
			if len(got.Headers) != 0 || got.Route != "" {
				t.Errorf("the tier left the headers %v and the route %q", got.Headers, got.Route)
			}
			return
		}
		must(t, l.Ack(h.ctx, []driver.Receipt{got.Receipt}))
	}
	t.Error("the delayed record never came")
}
