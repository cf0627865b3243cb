package redis_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/internal/servers"
)

// BenchmarkAgainstRaw publishes and then drains b.N messages, and has go-redis
// do the same with entries of the same fields on one stream.
func BenchmarkAgainstRaw(b *testing.B) {
	const batch = 1000
	f := newFixture(b, servers.Private(b, servers.Redis, servers.Options{Config: []string{"appendonly no"}}))
	ctx, body := b.Context(), make([]byte, 256)
	total := (b.N + batch - 1) / batch * batch
	// The server has one thread, so its time for each message is the ceiling, and other load hardly moves it.
	serverSeconds := func() (sum float64) {
		cpu := f.native.InfoMap(ctx, "cpu").Val()["CPU"]
		for _, name := range []string{"used_cpu_user", "used_cpu_sys"} {
			sum += must(strconv.ParseFloat(cpu[name], 64))(b)
		}
		return sum
	}
	timed := func(name string, work func()) float64 {
		used, began := serverSeconds(), time.Now()
		work()
		rate := float64(total) / time.Since(began).Seconds()
		b.ReportMetric((serverSeconds()-used)*1e6/float64(total), "server-µs/"+name)
		return rate
	}

	bus := f.provisioning("max_length=100000000")
	var handled atomic.Int64
	drained := make(chan struct{})
	f.subscribe(bus, broker.Subscription{}, func(context.Context, *broker.Message) error {
		if handled.Add(1) == int64(total) {
			close(drained)
		}
		return nil
	})
	publish := timed("publish", func() {
		for range total / batch {
			ms := make([]*broker.Message, batch)
			for i := range ms {
				ms[i] = &broker.Message{Key: strconv.Itoa(i), Type: "order", Body: body}
			}
			check(b, bus.Publish(ctx, f.topic, ms...))
		}
	})
	consume := timed("consume", func() {
		stop := f.run(bus)
		<-drained
		stop()
	})

	var fields []any
	for name, value := range f.native.XRangeN(ctx, "ferry:v1:{"+f.topic+"}:0/8", "-", "+", 1).Val()[0].Values {
		fields = append(fields, name, value)
	}
	check(b, f.native.XGroupCreateMkStream(ctx, "raw", "g", "0").Err())
	rawPublish := timed("raw-publish", func() {
		for range total / batch {
			pipe := f.native.Pipeline()
			for range batch {
				pipe.XAdd(ctx, &goredis.XAddArgs{Stream: "raw", Values: fields})
			}
			must(pipe.Exec(ctx))(b)
		}
	})
	rawConsume := timed("raw-consume", func() {
		for range total / batch {
			read := must(f.native.XReadGroup(ctx, &goredis.XReadGroupArgs{Group: "g", Consumer: "c", Streams: []string{"raw", ">"}, Count: batch}).Result())(b)
			ids := make([]string, batch)
			for i, m := range read[0].Messages {
				ids[i] = m.ID
			}
			check(b, f.native.XAck(ctx, "raw", "g", ids...).Err())
		}
	})

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(publish, "published/s")
	b.ReportMetric(publish/rawPublish, "publish/raw")
	b.ReportMetric(consume, "consumed/s")
	b.ReportMetric(consume/rawConsume, "consume/raw")
}
