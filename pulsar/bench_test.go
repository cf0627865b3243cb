package pulsar_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	native "github.com/apache/pulsar-client-go/pulsar"

	"github.com/ferry/ferry/broker"
)

// BenchmarkAgainstNative sets the bus beside the native client with key-based
// batches, the only ones that keep order. Both carry the same properties.
func BenchmarkAgainstNative(b *testing.B) {
	body := make([]byte, 256)
	for _, keys := range []int{10, 1000} {
		publishNative := func(b *testing.B, client native.Client, topic string) {
			producer := must(client.CreateProducer(native.ProducerOptions{Topic: topic, BatcherBuilderType: native.KeyBasedBatchBuilder}))(b)
			for i := range b.N {
				producer.SendAsync(b.Context(), &native.ProducerMessage{Key: fmt.Sprint(i % keys), Payload: body, Properties: map[string]string{
					"ce_specversion": "1.0", "ce_id": "01890a5d-ac96-774b-bcce-b302099a8057", "ce_source": "test", "ce_time": "2024-01-01T00:00:00.123456789Z",
				}}, func(_ native.MessageID, _ *native.ProducerMessage, err error) {
					if err != nil {
						b.Error(err)
					}
				})
			}
			check(b, producer.FlushWithCtx(b.Context()))
		}
		publishFerry := func(b *testing.B, bus *broker.Bus, topic string) {
			for i := range b.N {
				check(b, bus.PublishAsync(b.Context(), topic, &broker.Message{Key: fmt.Sprint(i % keys), Body: body}, func(err error) {
					if err != nil {
						b.Error(err)
					}
				}))
			}
			check(b, bus.Flush(b.Context()))
		}
		run := func(name string, bench func(b *testing.B, topic string)) {
			b.Run(fmt.Sprintf("keys=%d/%s", keys, name), func(b *testing.B) {
				b.ReportAllocs()
				bench(b, unique())
				b.StopTimer()
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
			})
		}

		run("publish/native", func(b *testing.B, topic string) { publishNative(b, nativeClient(b, shared(b)), topic) })
		run("publish/ferry", func(b *testing.B, topic string) { publishFerry(b, runBus(b, bare(shared(b)), true), topic) })
		run("consume/native", func(b *testing.B, topic string) {
			client := nativeClient(b, shared(b))
			publishNative(b, client, topic)
			b.ResetTimer()
			consumer := must(client.Subscribe(native.ConsumerOptions{
				Topic: topic, SubscriptionName: "g", Type: native.KeyShared, SubscriptionInitialPosition: native.SubscriptionPositionEarliest,
			}))(b)
			for range b.N {
				check(b, consumer.Ack(<-consumer.Chan()))
			}
			consumer.Close()
		})
		run("consume/ferry", func(b *testing.B, topic string) {
			bus := runBus(b, bare(shared(b)), true)
			publishFerry(b, bus, topic)
			var (
				handled atomic.Int64
				all     sync.WaitGroup
			)
			all.Add(1)
			b.ResetTimer()
			consumer := must(bus.Subscribe(b.Context(), broker.Subscription{Topic: topic, Group: "g"}, func(context.Context, *broker.Message) error {
				if handled.Add(1) == int64(b.N) {
					all.Done()
				}
				return nil
			}))(b)
			all.Wait()
			check(b, consumer.Stop(b.Context()))
		})
	}
}
