package broker_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
)

// sendEarly publishes n messages as on a broker that cannot withhold them.
func (r *rig) sendEarly(id string, n int, delay time.Duration) {
	r.Helper()
	sender, err := r.memory.Topic(r.Context(), driver.TopicSpec{Name: "t"})
	r.must(err)
	r.must(errors.Join(sender.Send(r.Context(), slices.Repeat([]driver.Record{{Key: "a", Headers: []driver.Header{
		{Name: "ce_id", Value: id}, {Name: "ce_deliverat", Value: time.Now().Add(delay).Format(time.RFC3339Nano)},
	}}}, n))...))
}

// timeline subscribes with a window of 8. Its result waits for the group, and says how many of each ID came when.
func (r *rig) timeline(s broker.Subscription) func() string {
	began, seen := time.Now(), &journal{}
	s.Concurrency, s.Window = 2, 8
	r.subscribe(s, func(_ context.Context, m *broker.Message) error {
		seen.add(fmt.Sprint(m.ID, "@", time.Since(began)))
		return nil
	})
	r.start()
	return func() string {
		r.idle()
		var runs []string
		for _, line := range slices.Compact(seen.all()) {
			runs = append(runs, fmt.Sprint(strings.Count(seen.String(), line), "x", line))
		}
		return strings.Join(runs, " ")
	}
}

func TestShortDelaysDoNotFillTheWindow(t *testing.T) {
	for _, unordered := range []bool{false, true} {
		withRig(t, nil, func(r *rig) {
			result := r.timeline(broker.Subscription{Unordered: unordered})
			r.sendEarly("late", 50, 4*time.Second)
			r.send("a2")
			r.expect("the history", result(), "1xa2@0s 50xlate@4s")
		})
	}
}

func TestALoneShortDelayCostsNoWrite(t *testing.T) {
	withRig(t, nil, func(r *rig) {
		r.faults.private = func() error {
			r.Error("the message was moved")
			return nil
		}
		result := r.timeline(broker.Subscription{})
		r.sendEarly("late", 1, 4*time.Second)
		r.expect("the history", result(), "1xlate@4s")
	})
}

func TestATierLetsGoOfDistantMessages(t *testing.T) {
	withRig(t, nil, func(r *rig) {
		r.faults.accepted = func(t *driver.Tenure) { t.Waiting, t.Tier = true, time.Minute }
		result := r.timeline(broker.Subscription{})
		r.sendEarly("distant", 50, 14*time.Minute)
		r.sendEarly("soon", 1, 90*time.Second)
		r.expect("the history", result(), "1xsoon@1m30s 50xdistant@14m0s")
	})
}

func TestARefusedMoveIsTriedAgain(t *testing.T) {
	withRig(t, nil, func(r *rig) {
		var mended atomic.Bool
		r.faults.private = func() error {
			if mended.Load() {
				return nil
			}
			return driver.ErrRejected
		}
		result := r.timeline(broker.Subscription{})
		r.sendEarly("late", 20, 24*time.Hour)
		time.Sleep(time.Minute)
		mended.Store(true)
		time.Sleep(9 * time.Minute)
		r.send("a2")
		r.expect("the history", result(), "1xa2@10m0s 20xlate@24h0m0s")
	})
}

func TestAGroupWithNowhereToMoveDelaysSaysSoOnce(t *testing.T) {
	withRig(t, nil, func(r *rig) {
		r.timeline(broker.Subscription{AtMostOnce: true})
		r.sendEarly("late", 3, time.Hour)
		time.Sleep(time.Minute)
		if n := strings.Count(r.log.String(), "delayed messages wait in this process"); n != 1 {
			r.Errorf("%d warnings in %s", n, r.log)
		}
	})
}
