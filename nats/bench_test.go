package nats_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/ferry/ferry/broker"
)

// BenchmarkAgainstNativeClient publishes and then consumes b.N messages of 256
// bytes and 1,000 keys, with Ferry and with the native client. The native
// client sends the same headers, on one subject, and acknowledges each message.
func BenchmarkAgainstNativeClient(b *testing.B) {
	for _, shards := range []string{"1", "4", "8"} {
		b.Run("shards="+shards, func(b *testing.B) {
			publish, consume, header := timeFerry(b, shards)
			rawPublish, rawConsume := timeNative(b, header)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N)/publish.Seconds(), "published/s")
			b.ReportMetric(float64(b.N)/consume.Seconds(), "consumed/s")
			b.ReportMetric(rawPublish.Seconds()/publish.Seconds(), "publish/native")
			b.ReportMetric(rawConsume.Seconds()/consume.Seconds(), "consume/native")
		})
	}
}

// countdown returns a function to call n times, and one that waits for that.
func countdown(n int) (tick func(), wait func()) {
	var seen atomic.Int64
	done := make(chan struct{})
	return func() {
		if seen.Add(1) == int64(n) {
			close(done)
		}
	}, func() { <-done }
}

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

func timeFerry(b *testing.B, shards string) (publish, consume time.Duration, header natsgo.Header) {
	d, topic, body := dial(b, sharedURL(b)+"?shards="+shards), unique("bench"), make([]byte, 256)
	bus, ctx := runBus(b, d, true), b.Context()
	topicOf(b, d, topic)
	publish = timed(func() {
		done := func(err error) {
			if err != nil {
				b.Error(err)
			}
		}
		for i := range b.N {
			check(b, bus.PublishAsync(ctx, topic, &broker.Message{Type: "bench", Key: strconv.Itoa(i % 1000), Body: body}, done))
		}
		check(b, bus.Flush(ctx))
	})

	tick, wait := countdown(b.N)
	consumer, err := bus.Subscribe(ctx, broker.Subscription{Topic: topic, Group: "g"}, func(context.Context, *broker.Message) error {
		tick()
		return nil
	})
	check(b, err)
	consume = timed(wait)
	check(b, consumer.Stop(ctx))

	stream, err := d.JetStream().Stream(ctx, "ferry1_"+topic)
	check(b, err)
	first, err := stream.GetMsg(ctx, 1)
	check(b, err)
	check(b, d.JetStream().DeleteStream(ctx, "ferry1_"+topic))
	return publish, consume, first.Header
}

func timeNative(b *testing.B, header natsgo.Header) (publish, consume time.Duration) {
	_, js := native(b, sharedURL(b))
	name, body, ctx := unique("bench"), make([]byte, 256), b.Context()
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: name})
	check(b, err)
	publish = timed(func() {
		for range b.N {
			_, err := js.PublishMsgAsync(&natsgo.Msg{Subject: name, Header: header, Data: body}, jetstream.WithStallWait(patience))
			check(b, err)
		}
		<-js.PublishAsyncComplete()
	})

	tick, wait := countdown(b.N)
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "g", MaxAckPending: -1})
	check(b, err)
	consuming, err := consumer.Consume(func(m jetstream.Msg) {
		if err := m.Ack(); err != nil {
			b.Error(err)
		}
		tick()
	}, jetstream.PullMaxMessages(2048))
	check(b, err)
	consume = timed(wait)
	consuming.Stop()
	check(b, js.DeleteStream(ctx, name))
	return publish, consume
}
