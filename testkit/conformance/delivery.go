package conformance

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ferry/ferry/broker"
)

var errFailed = errors.New("the handler failed on purpose")

// stuck keeps a message in backoff for longer than any case runs.
func stuck() error { return broker.Defer(errFailed, 5*time.Minute) }

func everyGroupGetsEveryMessage(e *env) {
	first, second := e.ledger(), e.ledger()
	other := e.subscription()
	other.Group = unique("h")
	n := e.node().subscribe(e.subscription(), first.handler(nil)).subscribe(other, second.handler(nil)).run()
	count := e.scaled(100) / 2
	second.batch(count, 5)
	n.publish(first.batch(count, 5)...)
	first.awaitAll()
	second.awaitAll()
}

// One key is stuck while many behind it finish. After a restart it is offered
// again, at no attempt's cost, and none of the finished ones is.
func successCoversNoFailure(e *env) {
	l := e.ledger()
	failed := newGate()
	first := e.member(e.subscription(), l.handler(func(_ context.Context, m *broker.Message) error {
		if m.Key == "stuck" {
			failed.open()
			return broker.RetryAfter(errFailed, time.Minute)
		}
		return nil
	}))
	first.publish(l.next("stuck"), l.next("stuck"))
	first.publish(l.batch(e.scaled(400)/2, 20)...)
	receive(e, "the first failure", failed.opened)
	l.awaitAllBut(2)
	first.stop()

	second := e.member(e.subscription(), l.handler(func(ctx context.Context, m *broker.Message) error {
		// A count kept across the restart may be 2, but the restart itself adds nothing.
		if attempt := broker.DeliveryFrom(ctx).Attempt; attempt > 1 && (m.Key != "stuck" || attempt > 2) {
			e.Errorf("G5: after a restart, %q is at attempt %d", m.Key, attempt)
		}
		return nil
	}))
	l.awaitAll()
	l.flush(second)
}

func unorderedMembersShare(e *env) {
	l := e.ledger()
	l.unordered = true
	s := e.subscription()
	s.Unordered = true
	var counts [2]atomic.Int64
	var members [2]*node
	for i := range members {
		members[i] = e.member(s, l.handler(func(context.Context, *broker.Message) error {
			counts[i].Add(1)
			return nil
		}))
	}
	e.await("both members to have had a message", func() bool {
		members[0].publish(l.batch(16, 16)...)
		l.awaitAll()
		return counts[0].Load() > 0 && counts[1].Load() > 0
	})
	members[0].publish(l.batch(e.scaled(200)/2, 16)...)
	members[1].stop()
	l.awaitAll()
}

// A new group at Latest skips the past, and misses nothing from the moment that
// Subscribe returns, even if its first process never runs.
func startPositions(e *env) {
	handler, _ := collect()
	n := e.node().subscribe(e.subscription(), handler)
	n.publish(&broker.Message{Key: "key-0", Body: []byte("1000")}) // the ledger would report it

	l := e.ledger()
	late := e.subscription()
	late.Group, late.Start = unique("h"), broker.Start{Latest: true}
	e.node().subscribe(late, l.handler(nil)).stop()
	n.publish(l.batch(12, 12)...)
	e.member(late, l.handler(nil))
	l.awaitAll()
}

func newGroupReadsHistory(e *env) {
	early, l := e.ledger(), e.ledger()
	n := e.member(e.subscription(), early.handler(nil))
	l.batch(20, 4)
	n.publish(early.batch(20, 4)...)
	early.awaitAll()
	late := e.subscription()
	late.Group = unique("h")
	n.subscribe(late, l.handler(nil))
	l.awaitAll()
}

func filterByRoute(e *env) {
	s := e.subscription()
	s.Filter = []string{"eu.*", "us.east.>", "plain"}
	handler, got := collect()
	n := e.member(s, handler)
	want := []string{"eu.created", "us.east.a", "us.east.a.b", "plain", "eu.last"}
	for _, route := range []string{"", "eu", "eu.created", "eu.a.b", "us.east", "us.east.a", "us.west.a", "us.east.a.b", "plain", "plain.a", "eu.last"} {
		n.publish(&broker.Message{Key: "k", Route: route, Body: []byte("x")})
	}
	var routes []string
	for !slices.Contains(routes, "eu.last") {
		routes = append(routes, receive(e, "a message that matches", got).Route)
	}
	if !slices.Equal(routes, want) {
		e.Errorf("the filter %q passed %q, want %q", s.Filter, routes, want)
	}
}

func delayAndExpiry(e *env) {
	handler, got := collect()
	n := e.member(e.subscription(), handler)
	n.publish(&broker.Message{Key: "k", ID: "expired", ExpiresAt: time.Now().Add(-time.Second)}, &broker.Message{Key: "k", ID: "live"})
	if m := receive(e, "the live message", got); m.ID != "live" {
		e.Fatalf("the message %q was handled", m.ID)
	}
	due := time.Now().Add(1500 * time.Millisecond)
	n.publish(&broker.Message{Key: "k", ID: "delayed", DeliverAt: due})
	if m := receive(e, "the delayed message", got); m.ID != "delayed" || time.Now().Before(due) {
		e.Errorf("%q was handled %v before it was due", m.ID, time.Until(due))
	}
}

// A message whose handler fails, or is cut short, does not come back.
func atMostOnceRepeatsNothing(e *env) {
	s := e.subscription()
	s.AtMostOnce = true
	cfg := e.config()
	cfg.DrainTimeout = time.Second
	starts := make(chan string, 16)
	handler := func(ctx context.Context, m *broker.Message) error {
		starts <- m.ID
		if m.ID == "cut-short" {
			<-ctx.Done()
		}
		return errFailed
	}
	first := e.nodeOn(e.h.Open(e.T), cfg).subscribe(s, handler).run()
	expect := func(n *node, id string) {
		e.Helper()
		n.publish(&broker.Message{Key: "k", ID: id})
		if got := receive(e, id, starts); got != id {
			e.Fatalf("under AtMostOnce, %q came again in place of %q", got, id)
		}
	}
	expect(first, "failed")
	expect(first, "cut-short")
	_ = first.halt()
	expect(e.member(s, handler), "next")
}

func retryHoldsBackOnlyItsKey(e *env) {
	l := e.ledger()
	mended := newGate()
	n := e.member(e.subscription(), l.handler(func(_ context.Context, m *broker.Message) error {
		if m.Key == "a" && !mended.isOpen() {
			return broker.Defer(errFailed, 20*time.Millisecond)
		}
		return nil
	}))
	n.publish(append([]*broker.Message{l.next("a"), l.next("a"), l.next("a")}, l.batch(24, 12)...)...)
	l.awaitAllBut(3)
	mended.open()
	l.flush(n)
}

func membersJoinAndLeave(e *env) {
	const keys = 40
	l := e.ledger()
	var handled [3]atomic.Int64
	member := func(i int) *node {
		return e.member(e.subscription(), l.handler(func(ctx context.Context, m *broker.Message) error {
			time.Sleep(time.Millisecond) // so that work is queued at each handover
			if handled[i].Add(1)%17 == 0 && broker.DeliveryFrom(ctx).Attempt == 1 {
				return errFailed
			}
			return nil
		}))
	}
	publisher, burst := e.node(), max(e.scaled(2000)/10, 10)
	feed := func() { publisher.publish(l.batch(burst, keys)...) }
	feedUntilBusy := func(i int) {
		e.await("member "+strconv.Itoa(i)+" to be given work", func() bool {
			feed()
			l.awaitAllBut(burst / 2)
			return handled[i].Load() > 0
		})
	}
	first := member(0)
	feed()
	second := member(1)
	feedUntilBusy(1)
	third := member(2)
	feed()
	first.stop()
	feed()
	second.stop()
	feedUntilBusy(2)
	l.flush(third)
}

func concurrencyBeyondPartitions(e *env) {
	const workers = 40
	l := e.ledger()
	s := e.subscription()
	s.Concurrency = workers
	var running atomic.Int64
	full := newGate()
	n := e.member(s, l.handler(func(ctx context.Context, _ *broker.Message) error {
		defer running.Add(-1)
		switch now := running.Add(1); {
		case now > workers:
			e.Errorf("%d handlers ran at once, with a Concurrency of %d", now, workers)
		case now == workers:
			full.open()
		}
		return full.wait(ctx)
	}))
	defer full.open()
	n.publish(l.batch(workers+10, workers+10)...)
	receive(e, "G4: 40 keys to be handled at once", full.opened)
	l.awaitAll()
}

// Keys in backoff must not hold up a handover, and with it the other keys of their shards.
func joinDuringBackoff(e *env) {
	const stuckKeys = 8 // so that one is likely in a shard that moves
	l := e.ledger()
	var failures, joinerHandled atomic.Int64
	work := func(handled *atomic.Int64) broker.Handler {
		return l.handler(func(_ context.Context, m *broker.Message) error {
			if m.Type == "stuck" {
				failures.Add(1)
				return stuck()
			}
			handled.Add(1)
			return nil
		})
	}
	first := e.member(e.subscription(), work(new(atomic.Int64)))
	for i := range stuckKeys {
		m := l.next("stuck-" + strconv.Itoa(i))
		m.Type = "stuck"
		first.publish(m)
	}
	e.await("the keys to be in backoff", func() bool { return failures.Load() >= stuckKeys })
	joiner := e.member(e.subscription(), work(&joinerHandled))
	round := func() {
		e.Helper()
		first.publish(l.batch(24, 24)...)
		l.awaitAllBut(stuckKeys)
	}
	e.await("the new member to be given work", func() bool {
		round()
		return joinerHandled.Load() > 0
	})
	round()

	// The handover finished none of them.
	first.stop()
	joiner.stop()
	e.member(e.subscription(), l.handler(nil))
	l.awaitAll()
}
