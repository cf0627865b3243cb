package nats_test

import (
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/shard"
)

// lossLog counts reports of messages that a stream's limits removed.
type lossLog struct{ atomic.Int32 }

func (l *lossLog) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "limits removed") {
		l.Add(1)
	}
	return len(line), nil
}

// keepingTwo is a group on a topic that keeps only its last two messages.
func keepingTwo(t *testing.T, lease time.Duration) (driver.Driver, driver.Sender, driver.GroupSpec, *lossLog) {
	d := open(t, sharedURL(t)+"?max_length=2&discard=old&lease="+lease.String())
	spec, reports := groupSpec(unique("limits")), &lossLog{}
	spec.Logger = slog.New(slog.NewTextHandler(reports, nil))
	return d, topicOf(t, d, spec.Topic), spec, reports
}

func TestMessagesRemovedWhileAGroupWasStoppedAreReportedOnce(t *testing.T) {
	t.Parallel()
	d, s, spec, reports := keepingTwo(t, longLease)
	g, err := d.Group(deadline(t), spec)
	check(t, err)
	send(t, s, "1", "2", "3", "4", "5")
	for range 2 {
		m, err := g.Join(deadline(t))
		check(t, err)
		check(t, m.Close(deadline(t)))
		if n := reports.Load(); n != 1 {
			t.Fatalf("the loss was reported %d times", n)
		}
	}
}

func TestMessagesRemovedAheadOfASlowGroupAreReported(t *testing.T) {
	t.Parallel()
	d, s, spec, reports := keepingTwo(t, 200*time.Millisecond)
	spec.Unordered = true
	join(t, d, spec)
	send(t, s, "1", "2", "3")
	eventually(t, "the loss is reported", func() bool { return reports.Load() > 0 })
}

func TestRemovalOfWhatAGroupDidNotNeedIsNotReported(t *testing.T) {
	t.Parallel()
	d, s, spec, reports := keepingTwo(t, longLease)
	send(t, s, "before", "the", "group", "1", "2")
	r := join(t, d, spec)
	// All of these have one key, so the other shards' consumers stay behind.
	l := r.lane(fmt.Sprintf("=%d", new(shard.Picker).Pick("k", 4)))
	ack(t, l, expect(t, l, "1 2")...)
	send(t, s, "3", "4")
	ack(t, l, expect(t, l, "3 4")...)
	check(t, r.leave())

	send(t, s, "5", "6")
	join(t, d, spec)
	if reports.Load() > 0 {
		t.Error("a loss was reported")
	}
}
