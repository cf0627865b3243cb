package rabbit

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Every member waits in line at every shard, all with the same priority, so a
// shard's number of consumers is the number of members. One that owns more than
// its share gives a shard up and goes to the back of that line; the shard moves
// down the line until it meets a member with room.
//
// Consumer priorities would spread shards with less code. But a shard whose
// takeover is pending delivers nothing until its owner, who is not told, has
// acknowledged everything: one key in backoff would stall all the others.

const balanceEvery = 500 * time.Millisecond

// share is the most shards that one of so many members keeps.
func (m *member) share(members int) int {
	members = max(members, 1)
	return (len(m.layout.queues) + members - 1) / members
}

// claim records a shard as this member's, unless it may decline and has its share.
func (m *member) claim(seat int, l lane, mayDecline bool) bool {
	shard, ok := l.(*queueLane)
	if !ok || !m.layout.sharded {
		return true
	}
	members := 1
	if mayDecline {
		members = shard.consumer.rivals()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.held) >= m.share(members) {
		return false
	}
	m.held[seat] = l
	return true
}

// rivals counts the queue's consumers, this one included, or returns 0.
func (s *consumer) rivals() int {
	s.calls.Lock()
	defer s.calls.Unlock()
	q, _ := s.ch.QueueDeclarePassive(s.queue, true, false, false, false, nil)
	return q.Consumers
}

func (m *member) release(seat int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.held, seat)
}

// shed revokes the shards beyond this member's share.
func (m *member) shed(members int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	kept := 0
	for seat := range m.layout.queues {
		l, ok := m.held[seat]
		if !ok {
			continue
		}
		select {
		case <-l.Tenure().Revoked():
		default:
			if kept++; kept > m.share(members) {
				l.Tenure().Revoke()
			}
		}
	}
}

// watch asks after the queues in turn, for balance and for health.
func (m *member) watch() {
	s := &session{ctx: context.Background(), d: m.d, conn: m.conn}
	defer func() {
		if s.ch != nil {
			_ = s.ch.Close()
		}
	}()
	previous := 0
	for turn := 0; ; {
		if m.pause(balanceEvery); m.life.Err() != nil {
			return
		}
		name := m.layout.queues[turn%len(m.layout.queues)]
		overdue := time.AfterFunc(m.d.cfg.Lease/3, func() { m.setStalled(fmt.Errorf("rabbit: the broker is not answering for the queue %q", name)) })
		q, exists := s.inspect(name)
		overdue.Stop()
		if !exists {
			s.fail(notFound("the queue %q has gone", name))
			m.stop(classify(s.err))
			return
		}
		// A count can be off by one for the moment of a handover, so it takes two.
		var stalled error
		if q.Consumers == 0 && previous == 0 && turn > 0 && m.isWanted() {
			stalled = errors.New("rabbit: the queue " + name + " reports no consumer; it may have lost its quorum")
		}
		m.setStalled(stalled)
		m.shed(min(q.Consumers, previous))
		if previous = q.Consumers; previous > 0 {
			turn++
		}
	}
}

func (m *member) isWanted() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.wanted.Err() == nil
}

func (m *member) setStalled(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stalled = err
}
