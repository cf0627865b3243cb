package rabbit_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

func TestReadersOfDeadLettersLeaveThemForRedrive(t *testing.T) {
	t.Parallel()
	const letters = 300 // more than is prefetched
	h := shared(t)
	d := h.driver(shards(1))
	s, err := d.Topic(h.ctx, driver.TopicSpec{Name: h.topic, Create: true, DeadLetters: true})
	must(t, err)
	h.fill(s, 0, letters)

	var starting sync.WaitGroup
	for _, member := range []*rabbit.Driver{d, d, h.driver(shards(1))} {
		starting.Go(func() {
			if _, err := member.Group(h.ctx, h.spec("alerts")); err != nil {
				t.Error(err)
			}
		})
	}
	starting.Wait()
	n := h.native()
	if cursors := n.inspect("ferry.v1:" + h.topic + ":alerts:cursor").Messages; cursors != 1 {
		t.Errorf("members that started together stored %d starts", cursors)
	}
	in := h.attached().subscribe(broker.Subscription{Group: "alerts", Concurrency: 1, Middleware: noLetters})
	for i := range letters {
		in.want(fmt.Sprint(i))
	}

	redrive := h.spec("redrive")
	redrive.Inspect, redrive.Unordered, redrive.Create = true, true, false
	l := h.accept(h.join(h.group(d, redrive)))
	for i := range letters {
		got := h.fetch(l, 1)[0]
		if string(got.Body) != fmt.Sprint(i) {
			t.Fatalf("delivery %d is letter %s", i, got.Body)
		}
		must(t, l.Ack(h.ctx, []driver.Receipt{got.Receipt}))
	}
	must(t, l.Close(h.ctx, nil))
	if left := n.inspect(h.topic).Messages; left != 0 {
		t.Errorf("%d letters are left", left)
	}
}
