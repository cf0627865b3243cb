package rabbit_test

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/rabbit"
)

func load(n, size int) []*broker.Message {
	msgs, body := make([]*broker.Message, n), make([]byte, size)
	for i := range msgs {
		msgs[i] = &broker.Message{Key: strconv.Itoa(i % 1000), Body: body}
	}
	return msgs
}

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // the first leaves what pools hold
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / (1 << 20)
}

// With default settings and every handler blocked, what a member holds must not
// depend on the backlog.
func BenchmarkBlockedHandlerHoldsABoundedBacklog(b *testing.B) {
	const shardCount, prefetch, windowBytes = 8, 256, 64 << 20
	for _, c := range []struct{ backlog, size int }{{10_000, 4 << 10}, {50_000, 4 << 10}, {2400, 256 << 10}} {
		backlog, size := c.backlog, c.size
		b.Run(fmt.Sprintf("%dx%dKiB", backlog, size>>10), func(b *testing.B) {
			for b.Loop() {
				h, before := shared(b), liveHeap() // now, so that what publishing frees later hides nothing
				h.group(h.driver(shards(0)), h.spec("g"))
				publisher := h.bus(shards(0))
				publisher.publish(load(backlog, size)...)
				publisher.stop()

				n, release := h.native(), make(chan struct{})
				must(b, h.bus(shards(0)).try(broker.Subscription{}, func(context.Context, *broker.Message) error {
					<-release
					return nil
				}))
				held := func() int {
					left := backlog
					for i := range shardCount {
						left -= n.inspect(fmt.Sprintf("ferry.v1:%s:g:%d", h.topic, i)).Messages
					}
					return left
				}
				eventually(b, "prefetch to fill", func() bool { return held() >= shardCount*prefetch })
				time.Sleep(2 * time.Second) // time to overshoot
				unacked, heap := held(), liveHeap()-before
				close(release)
				b.ReportMetric(float64(unacked), "unacked")
				b.ReportMetric(heap, "heap-MiB")
				if bound := min(2*shardCount*prefetch*float64(size), 2.5*windowBytes) / (1 << 20); unacked > shardCount*prefetch || heap > bound {
					b.Errorf("it holds %d messages in %.1f MiB", unacked, heap)
				}
			}
		})
	}
}

// Ferry on its default eight shards, against the plain client on one quorum
// queue with pipelined confirms, prefetch 1,000 and one acknowledgement per 100.
func BenchmarkAgainstTheNativeClient(b *testing.B) {
	const count, size = 50_000, 256
	rate := func(work func()) float64 {
		began := time.Now()
		work()
		return count / time.Since(began).Seconds()
	}
	for b.Loop() {
		h := shared(b)
		n, body := h.native(), make([]byte, size)
		queue := n.queue(h.topic+".native", quorum())
		nativePublish := rate(func() {
			confirms := make([]*amqp.DeferredConfirmation, count)
			for i := range confirms {
				var err error
				confirms[i], err = n.PublishWithDeferredConfirm("", queue, true, false, amqp.Publishing{
					DeliveryMode: amqp.Persistent, Body: body, Headers: amqp.Table{"id": strconv.Itoa(i), "key": strconv.Itoa(i % 1000)},
				})
				if must(b, err); i >= 1000 {
					confirms[i-1000].Wait()
				}
			}
			confirms[count-1].Wait()
		})
		nativeConsume := rate(func() {
			must(b, n.Qos(1000, 0, false))
			deliveries, err := n.Consume(queue, "", false, false, false, false, nil)
			must(b, err)
			for i := 1; i <= count; i++ {
				if m := <-deliveries; i%100 == 0 {
					must(b, m.Ack(true))
				}
			}
		})

		defaults := func(c *rabbit.Config) { c.Shards = 0 }
		h.group(h.driver(defaults), h.spec("g"))
		bus, msgs := h.bus(defaults), load(count, size)
		publish := rate(func() { bus.publish(msgs...) })
		var handled atomic.Int64
		done := make(chan struct{})
		must(b, bus.try(broker.Subscription{}, func(context.Context, *broker.Message) error {
			if handled.Add(1) == count {
				close(done)
			}
			return nil
		}))
		consume := rate(func() { <-done })
		b.ReportMetric(publish, "published/s")
		b.ReportMetric(consume, "handled/s")
		b.ReportMetric(publish/nativePublish, "publish-ratio")
		b.ReportMetric(consume/nativeConsume, "consume-ratio")
	}
}
