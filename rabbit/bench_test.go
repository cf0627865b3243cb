package rabbit_test

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/ferry/ferry/broker"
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
