package kafka_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/servers"
	"github.com/ferry/ferry/kafka"
	"github.com/ferry/ferry/testkit/conformance"
	"github.com/ferry/ferry/testkit/kafkatest"
)

func TestTables(t *testing.T) {
	t.Parallel()
	addr := servers.Shared(t, servers.Kafka).Addr
	conformance.RunTables(t, func(t *testing.T) driver.Driver {
		return at(t, addr).connect(kafka.Config{Topics: kafka.TopicConfig{Partitions: 3}})
	})
}

// longs reads and writes what Java's Serdes.Long does.
type longs struct{}

func (longs) Encode(_ context.Context, _ string, v any, m *broker.Message) error {
	m.Body = binary.BigEndian.AppendUint64(nil, uint64(v.(int64)))
	return nil
}

func (longs) Decode(_ context.Context, _ string, m *broker.Message, v any) error {
	if len(m.Body) != 8 {
		return fmt.Errorf("a long has 8 bytes, not %d", len(m.Body))
	}
	*v.(*int64) = int64(binary.BigEndian.Uint64(m.Body))
	return nil
}

func long(key string, n uint64) *kgo.Record {
	return kgo.KeySliceRecord([]byte(key), binary.BigEndian.AppendUint64(nil, n))
}

func (c *cluster) table(cfg kafka.Config) (*broker.Table[int64], error) {
	c.t.Helper()
	bus, err := broker.New(c.connect(cfg), broker.Config{Source: "test", Logger: c.logger()})
	check(c.t, err)
	c.t.Cleanup(func() { check(c.t, bus.Close()) })
	return broker.OpenTable(c.ctx, bus, broker.Topic[int64]{Name: c.topic, Codec: longs{}}, broker.TableConfig{})
}

func (c *cluster) expectTable(table *broker.Table[int64], want string) {
	c.t.Helper()
	check(c.t, table.CatchUp(c.ctx))
	got := map[string]int64{}
	for e, err := range table.All(c.ctx) {
		check(c.t, err)
		got[e.Key] = e.Value
	}
	if fmt.Sprint(got) != want {
		c.t.Fatalf("the table holds %v, want %s", got, want)
	}
}

func TestTableWaitsForTransactionsAndPassesTheirMarkers(t *testing.T) {
	c := shared(t)
	c.createTopic(c.topic, 1, "cleanup.policy", "compact")
	job := c.client(kgo.TransactionalID(c.topic))
	begin := func(r *kgo.Record) {
		check(t, job.BeginTransaction())
		check(t, job.ProduceSync(c.ctx, r).FirstErr())
	}
	begin(long("a", 1))
	check(t, job.EndTransaction(c.ctx, kgo.TryCommit))
	table, err := c.table(kafka.Config{})
	check(t, err)
	c.expectTable(table, "map[a:1]")

	begin(long("a", 2))
	check(t, c.native.ProduceSync(c.ctx, long("b", 3)).FirstErr())
	soon, cancel := context.WithTimeout(c.ctx, 500*time.Millisecond)
	defer cancel()
	if err := table.CatchUp(soon); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("with a confirmed write behind an open transaction, CatchUp gave %v", err)
	}
	check(t, job.EndTransaction(c.ctx, kgo.TryAbort))
	c.expectTable(table, "map[a:1 b:3]")
}

func TestTableWhoseRecordsWereAllDeleted(t *testing.T) {
	c := shared(t)
	c.createTopic(c.topic, 1, "cleanup.policy", "compact,delete")
	check(t, c.native.ProduceSync(c.ctx, long("a", 1), long("b", 2)).FirstErr())
	var end kadm.Offsets
	end.AddOffset(c.topic, 0, 2, -1)
	deleted, err := c.admin.DeleteRecords(c.ctx, end)
	check(t, errors.Join(err, deleted.Error()))
	table, err := c.table(kafka.Config{})
	check(t, err)
	c.expectTable(table, "map[]")
}

// A real broker cannot be made to compact on demand.
func TestTableWhoseTailWasCompactedAway(t *testing.T) {
	t.Parallel()
	server := kafkatest.Start(t)
	c := at(t, server.Addr())
	c.createTopic(c.topic, 1, "cleanup.policy", "compact", "delete.retention.ms", "0")
	for _, r := range []*kgo.Record{long("a", 1), long("b", 2), {Key: []byte("b"), Timestamp: time.Now().Add(-time.Hour)}} {
		check(t, c.native.ProduceSync(c.ctx, r).FirstErr())
	}
	server.Native().Compact()
	table, err := c.table(kafka.Config{})
	check(t, err)
	c.expectTable(table, "map[a:1]")
}

func TestTableIsReadAgainWhenItsTopicIsReplaced(t *testing.T) {
	c := shared(t)
	c.createTopic(c.topic, 1, "cleanup.policy", "compact")
	check(t, c.native.ProduceSync(c.ctx, long("a", 1), long("b", 2)).FirstErr())
	table, err := c.table(kafka.Config{})
	check(t, err)
	c.expectTable(table, "map[a:1 b:2]")
	_, err = c.admin.DeleteTopic(c.ctx, c.topic)
	check(t, err)
	c.createTopic(c.topic, 1, "cleanup.policy", "compact")
	check(t, c.client().ProduceSync(c.ctx, long("b", 3)).FirstErr())
	c.expectTable(table, "map[b:3]")
}

func TestTableRefusesATopicThatIsNotCompacted(t *testing.T) {
	c := shared(t)
	c.createTopic(c.topic, 1)
	_, err := c.table(kafka.Config{})
	mentions(t, err, "cleanup.policy")
}
