package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

func TestStreamTopicReplaysFromEachGroupsStart(t *testing.T) {
	t.Parallel()
	h := shared(t)
	publisher := h.bus(h.is(rabbit.Topic{Stream: true}), func(c *rabbit.Config) { c.Retention = time.Hour })
	publisher.publish(keyed("old")...)
	at := time.Now().Truncate(time.Second).Add(time.Second) // a stream is searched by whole seconds
	time.Sleep(time.Until(at))
	publisher.publish(keyed("recent")...)

	// The groups are made now, and first read by a bus that is told nothing of the stream.
	starts := map[string]broker.Start{"earliest": {}, "time": {Time: at}, "latest": {Latest: true}}
	for group, start := range starts {
		spec := h.spec(group)
		spec.Start = start
		h.group(h.driver(), spec)
	}
	publisher.publish(keyed("new")...)
	b := h.attached()
	for group, want := range map[string][]string{"earliest": {"old", "recent", "new"}, "time": {"recent", "new"}, "latest": {"new"}} {
		b.subscribe(broker.Subscription{Group: group, Middleware: noLetters}).want(want...)
	}
}

func TestStreamGroupResumesPastAStuckMessage(t *testing.T) {
	t.Parallel()
	h := shared(t)
	n := h.native()
	stream := n.queue(h.topic+".s", amqp.Table{amqp.QueueTypeArg: "stream"})
	for _, body := range []string{"done", "stuck", "also done"} {
		n.publish("", stream, amqp.Publishing{Body: []byte(body)})
	}
	s := broker.Subscription{Options: []driver.Option{rabbit.Stream(stream)}, Concurrency: 1, Middleware: noLetters}

	first, handled := h.bus(), make(chan *broker.Message, 3)
	must(t, first.try(s, func(_ context.Context, m *broker.Message) error {
		if handled <- m; string(m.Body) == "stuck" {
			return broker.RetryAfter(errors.New("not now"), time.Hour)
		}
		return nil
	}))
	receive(t, handled)
	stuck := receive(t, handled)
	receive(t, handled)

	second := h.attached()
	in := second.subscribe(s)
	first.stop()
	n.publish("", stream, amqp.Publishing{Body: []byte("later")})
	if m := in.next(); string(m.Body) != "stuck" || m.ID == "" || m.ID != stuck.ID {
		t.Errorf("the successor began with %q, whose ID is %q; want the stuck message and its ID %q", m.Body, m.ID, stuck.ID)
	}
	in.want("later")
}

func TestStreamThatWasMadeAgainIsNotSkippedInSilence(t *testing.T) {
	t.Parallel()
	h := shared(t)
	n, stream := h.native(), h.topic+".s"
	create := func() { n.queue(stream, amqp.Table{amqp.QueueTypeArg: "stream"}) }
	publish := func() { n.publish("", stream, amqp.Publishing{}) }
	create()
	for range 3 {
		publish()
	}
	spec := h.spec("g")
	spec.Options, spec.Start.Latest = []driver.Option{rabbit.Stream(stream)}, true
	g := h.group(h.driver(), spec)
	_, err := n.QueueDelete(stream, false, false, false)
	must(t, err)
	create()
	publish()

	m := h.join(g)
	eventually(t, "the member to fail", func() bool { return m.Err() != nil })
	wantError(t, m.Err(), nil, "offset 1", "made again")
}

func TestSlowLinkIsNotTakenForTheEndOfAStream(t *testing.T) {
	t.Parallel()
	h := shared(t)
	n := h.native()
	stream := n.queue(h.topic+".s", amqp.Table{amqp.QueueTypeArg: "stream"})
	n.publish("", stream, amqp.Publishing{Body: make([]byte, 100<<10)}) // several of the proxy's reads
	far, link := h.proxied(t)
	d := far.driver()
	link.Delay(600 * time.Millisecond)
	end, err := rabbit.EndOf(h.ctx, d, stream)
	link.Delay(0)
	must(t, err)
	if end != 1 {
		t.Errorf("the stream ends at offset %d, want 1", end)
	}
}

func TestGroupThatRetentionOvertookSaysSoAndGoesOn(t *testing.T) {
	t.Parallel()
	h := shared(t)
	n := h.native()
	stream := n.queue(h.topic+".s", amqp.Table{amqp.QueueTypeArg: "stream", amqp.StreamMaxLenBytesArg: 2000, amqp.StreamMaxSegmentSizeBytesArg: 1000})
	publish := func() { n.publish("", stream, amqp.Publishing{Body: make([]byte, 1500)}) }
	publish()
	var log strings.Builder
	spec := h.spec("g")
	spec.Options, spec.Start.Latest = []driver.Option{rabbit.Stream(stream)}, true
	spec.Logger = slog.New(slog.NewTextHandler(&log, nil))
	g := h.group(h.driver(), spec)

	eventually(t, "retention to pass the group", func() bool {
		publish()
		probe := h.native()
		defer probe.Close()
		must(t, probe.Qos(1, 0, false))
		oldest, err := probe.Consume(stream, "", false, false, false, false, amqp.Table{"x-stream-offset": "first"})
		must(t, err)
		offset, _ := receive(t, oldest).Headers["x-stream-offset"].(int64)
		return offset > 1
	})
	m := h.join(g)
	l := h.accept(m)
	if l.Tenure().Name != stream { // the lane of its retries
		l = h.accept(m)
	}
	next := h.fetch(l, 1)[0].Position.Offset
	if want := fmt.Sprintf("from=1 to=%d", next-1); !strings.Contains(log.String(), want) {
		t.Errorf("the log lacks %q: %s", want, &log)
	}
}
