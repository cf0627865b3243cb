package pulsar

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	native "github.com/apache/pulsar-client-go/pulsar"

	"github.com/ferry/ferry/broker/driver"
)

// lane is one consumer on one partition, for one connection. The client must
// not reconnect: the broker has by then given the unacknowledged messages to
// others, and would send some of them again behind those that we still hold.
type lane struct {
	g         *group
	feed      *feed
	partition int
	tenure    driver.Tenure
	consumer  native.Consumer
	prefetch  *prefetch
	leaving   atomic.Bool
	closed    chan struct{}

	// calling keeps an abandoned acknowledgement from overlapping the
	// consumer's Close, after which the client would never answer it.
	calling sync.Mutex

	mu      sync.Mutex
	lastSeq int64
	newest  entry // of those fetched
	held    map[int64]native.MessageID
	// unacked counts, for each batch, the messages that were received and not acknowledged.
	unacked map[entry]int

	// These belong to the goroutine that reads the connection.
	active    bool
	lastEntry entry
	lastKey   string
}

// entry names what the broker stores and sends: a message, or a batch of them.
type entry struct{ ledger, id int64 }

var noEntry = entry{-1, -1}

func entryOf(id native.MessageID) entry { return entry{id.LedgerID(), id.EntryID()} }

func (e entry) before(other entry) bool {
	return e.ledger < other.ledger || (e.ledger == other.ledger && e.id < other.id)
}

func (m *member) attach(ctx context.Context, f *feed, name string, partition int) (*lane, error) {
	g := m.g
	l := &lane{
		g: g, feed: f, partition: partition, closed: make(chan struct{}),
		held: map[int64]native.MessageID{}, unacked: map[entry]int{}, lastEntry: noEntry,
	}
	l.tenure.Name, l.tenure.AckDelay = name, 2*time.Millisecond
	l.prefetch = newPrefetch(&g.depth, func() int { return g.spec.WindowBytes / int(max(m.partitions.Load(), 1)) }, l.tenure.Revoke)
	disconnected := func() { l.tenure.Lose(errDisconnected) }
	options := native.ConsumerOptions{
		Topic: name, SubscriptionName: f.subscription, Type: f.kind,
		// This applies only to a subscription that has gone, or a new partition.
		SubscriptionInitialPosition:    native.SubscriptionPositionEarliest,
		Name:                           g.d.cfg.ClientName + "-" + rand.Text()[:10],
		MessageChannel:                 l.prefetch.source,
		ReceiverQueueSize:              l.prefetch.size,
		AckWithResponse:                true,
		AckGroupingOptions:             &native.AckGroupingOptions{},
		EnableBatchIndexAcknowledgment: true,
		MaxReconnectToBroker:           new(uint),
		BackOffPolicyFunc:              onDisconnect(disconnected),
		AutoDiscoveryPeriod:            never,
		Interceptors:                   native.ConsumerInterceptors{events{l}},
	}
	if f.kind == native.Failover {
		options.PriorityLevel, options.EventListener = seniority(), events{l}
	}
	g.d.subscribing.Store(options.Name, disconnected)
	defer g.d.subscribing.Delete(options.Name)
	var err error
	l.consumer, err = await(ctx, func() (native.Consumer, error) { return viaLiveHost(g.d, native.Client.Subscribe, options) }, native.Consumer.Close)
	if err != nil {
		return nil, explain(err, "subscribing to %s as %s", name, f.subscription)
	}
	l.prefetch.start()
	return l, nil
}

// seniority is a Failover priority that puts a later consumer further back. The
// broker would otherwise hand over to a newcomer with messages still in
// progress. It wraps every 248 days, when one newcomer does take over.
func seniority() int { return int(time.Now().UnixMilli() / 10 % math.MaxInt32) }

func (l *lane) Tenure() *driver.Tenure { return &l.tenure }

func (l *lane) Fetch(ctx context.Context, dst []driver.Delivery, maxBytes int) (int, error) {
	for {
		if err := l.tenure.Err(); err != nil {
			return 0, err
		}
		if messages := l.prefetch.take(len(dst), maxBytes); len(messages) > 0 {
			l.hand(messages, dst)
			return len(messages), nil
		}
		select {
		case <-l.prefetch.ready:
		case <-l.tenure.Lost():
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (l *lane) hand(messages []native.Message, dst []driver.Delivery) {
	for i, m := range messages {
		dst[i] = decode(m, l.partition)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, m := range messages {
		l.lastSeq++
		l.held[l.lastSeq], dst[i].Receipt.Seq = m.ID(), l.lastSeq
		// The broker does not count what it takes back from a dead member, but sends it out of turn.
		if at := entryOf(m.ID()); at.before(l.newest) {
			dst[i].Repeated = true
		} else {
			l.newest = at
		}
	}
	clear(messages)
}

// Ack returns once the broker has confirmed, so Close has nothing to flush.
func (l *lane) Ack(ctx context.Context, receipts []driver.Receipt) error {
	if err := l.tenure.Err(); err != nil {
		return err
	}
	ids := l.settle(receipts)
	if err := l.call(ctx, func() error { return l.consumer.AckIDList(ids) }); err != nil {
		l.tenure.Lose(fmt.Errorf("pulsar: acknowledgements on %s were not confirmed: %w", l.tenure.Name, oneCause(err)))
	}
	return l.tenure.Err()
}

// settle forgets deliveries, and returns the IDs that acknowledge them.
func (l *lane) settle(receipts []driver.Receipt) []native.MessageID {
	ids := make([]native.MessageID, 0, len(receipts))
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range receipts {
		id, ok := l.held[r.Seq]
		if !ok {
			continue
		}
		delete(l.held, r.Seq)
		if id.BatchSize() > 1 {
			e := entryOf(id)
			if l.unacked[e]--; l.unacked[e] == 0 {
				// The client never sees the end of a batch that another member
				// began, and the broker holds a key until a batch is acknowledged whole.
				delete(l.unacked, e)
				id = native.NewMessageID(e.ledger, e.id, -1, id.PartitionIdx())
			}
		}
		ids = append(ids, id)
	}
	return ids
}

// oneCause shortens the client's error, which lists every message.
func oneCause(err error) error {
	if causes, ok := errors.AsType[native.AckError](err); ok {
		for _, cause := range causes {
			return cause
		}
	}
	return err
}

// call makes a round trip on the consumer, waiting no longer than the lease or the tenure.
func (l *lane) call(ctx context.Context, do func() error) error {
	done := make(chan error, 1)
	go func() {
		l.calling.Lock()
		defer l.calling.Unlock()
		done <- do()
	}()
	lease := time.NewTimer(l.g.d.cfg.Lease)
	defer lease.Stop()
	select {
	case err := <-done:
		return err
	case <-l.tenure.Lost():
		return l.tenure.Err()
	case <-lease.C:
		return errors.New("the broker did not answer within the lease")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close closes the consumer, whereupon the broker redelivers in order. A
// negative acknowledgement would let later messages overtake.
func (l *lane) Close(ctx context.Context, _ []driver.Receipt) error {
	defer close(l.closed)
	l.leaving.Store(true)
	err := l.call(ctx, func() error {
		l.consumer.Close()
		l.prefetch.stop()
		return nil
	})
	if err != nil && l.tenure.Err() == nil {
		return fmt.Errorf("pulsar: leaving %s: %w", l.tenure.Name, err)
	}
	return l.tenure.Err()
}

// events hears from the client, on the goroutine that reads the connection.
type events struct{ l *lane }

// BeforeConsume sees all of a batch before any of it can be fetched.
func (e events) BeforeConsume(m native.ConsumerMessage) {
	l, id, key := e.l, m.ID(), keyOf(m.Message)
	at := entryOf(id)
	if l.feed.kind == native.Failover && !l.active {
		// The broker can feed a successor from where the last member had read to. Only
		// a second later does it go back to what is unacknowledged, and announce the change.
		l.prefetch.abandon()
	}
	if id.BatchSize() > 1 && !l.prefetch.isShedding() { // what is shed is never acknowledged
		l.mu.Lock()
		l.unacked[at]++
		l.mu.Unlock()
	}
	if at == l.lastEntry && key != l.lastKey && l.feed.kind == native.KeyShared && !l.g.spec.Unordered {
		l.g.mixedBatch.Do(func() {
			l.g.logger.Warn("pulsar: a producer mixes keys in its batches, so several members cannot keep order: "+
				"have it batch by key, or subscribe with pulsar.Failover or Unordered", "topic", l.tenure.Name, "producer", m.ProducerName())
		})
	}
	l.prefetch.received(weight(m.Message), at != l.lastEntry)
	l.lastEntry, l.lastKey = at, key
}

func (e events) BecameActive(native.Consumer, string, int32) { e.l.active = true }

func (e events) BecameInactive(native.Consumer, string, int32) {
	if e.l.active {
		e.l.tenure.Lose(errors.New("pulsar: the broker made another Failover member active"))
	}
}

func (e events) OnConsumerClose(native.Consumer, error) {
	if !e.l.leaving.Load() {
		e.l.tenure.Lose(errors.New("pulsar: the client was closed"))
	}
}

func (events) OnAcknowledge(native.Consumer, native.MessageID)        {}
func (events) OnNegativeAcksSend(native.Consumer, []native.MessageID) {}
