package engine

import (
	"fmt"
	"time"
)

// Breaker tells an outage, in which every message fails, from a message that
// fails while others succeed. Zero Failures turns it off.
type Breaker struct {
	Failures          int
	Cooldown, MaxOpen time.Duration
}

// A breaker is guarded by the scheduler's lock. A nil one is always closed.
type breaker struct {
	Breaker
	// streak has the messages that have failed since the last success, with the
	// attempts that they get back if this proves to be an outage.
	streak  map[fingerprint]int
	refunds map[fingerprint]int

	cause   error     // set while it is open
	opened  time.Time // or when it last gave up on a message
	cooling *time.Timer
	probing bool
}

func newBreaker(cfg Breaker) *breaker {
	if cfg.Failures == 0 {
		return nil
	}
	return &breaker{Breaker: cfg, streak: map[fingerprint]int{}}
}

func (b *breaker) isOpen() bool { return b != nil && b.cause != nil }

func (b *breaker) blocks() bool { return b.isOpen() && (b.probing || b.cooling != nil) }

func (b *breaker) succeeded() { clear(b.streak) }

func (b *breaker) err() error {
	if !b.isOpen() {
		return nil
	}
	return fmt.Errorf("the breaker is open, and probes every %v: %w", b.Cooldown, b.cause)
}

// hasUntried reports whether a lane has a message that could be a fresh probe. One
// that waits behind its key's failing head could not. The lock is held.
func (l *lane) hasUntried() bool {
	for it := l.s.ready.head; it != nil && l.ready > 0; it = it.nextReady {
		if it.lane == l && (it.trouble == nil || it.trouble.failure == nil) {
			return true
		}
	}
	return false
}

// A charge is what a failed attempt costs its message.
type charge uint8

const (
	oneAttempt charge = iota
	noAttempt
	allAttempts
)

// charge weighs a failure that would be retried. No lock is held.
func (s *scheduler) charge(it *item, m *Message, err error) charge {
	b := s.breaker
	if b == nil {
		return oneAttempt
	}
	id, t := identify(m), it.trouble
	s.mu.Lock()
	cost, wasOpen := b.weigh(id, t, it.probe, t.attempts+1 >= s.cfg.MaxAttempts), b.isOpen()
	if cost == noAttempt {
		if b.cause = err; !wasOpen {
			b.opened, b.refunds, b.streak = time.Now(), b.streak, map[fingerprint]int{}
			s.cool()
		}
	}
	s.mu.Unlock()
	if cost == noAttempt && !wasOpen {
		s.consumer.log.Error("ferry: the breaker opened; only probes run until one succeeds", "error", err)
	}
	return cost
}

func (b *breaker) weigh(id fingerprint, t *trouble, probe, last bool) charge {
	if b.isOpen() {
		// Bad messages with no good one behind them look like an outage for ever.
		if probe && time.Since(b.opened) >= b.MaxOpen {
			b.opened = time.Now()
			return allAttempts
		}
		return noAttempt
	}
	spent, known := b.streak[id]
	if !known && !t.first.IsZero() { // it failed before a success and now after, so this one stands
		if len(b.streak) < b.Failures {
			b.streak[id] = 0
		}
		return oneAttempt
	}
	b.streak[id] = spent
	if len(b.streak) >= b.Failures || (last && len(b.streak) > 1) {
		return noAttempt
	}
	b.streak[id]++
	return oneAttempt
}

// refund gives back what a message spent before the breaker opened. No lock is held.
func (s *scheduler) refund(it *item, m *Message) {
	id, t := identify(m), s.troubled(it, m)
	s.mu.Lock()
	defer s.mu.Unlock()
	t.attempts = max(t.attempts-s.breaker.refunds[id], 0)
	delete(s.breaker.refunds, id)
	m.Attempt = t.attempts + 1
}

// cool holds off the next probe. The lock is held.
func (s *scheduler) cool() {
	b := s.breaker
	b.cooling = time.AfterFunc(b.Cooldown, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		b.cooling = nil
		s.wake()
	})
}

// tellBreaker passes on how an attempt ended. The lock is held.
func (s *scheduler) tellBreaker(it *item, next *outcome) {
	b := s.breaker
	switch {
	case !it.probe && next.succeeded:
		b.succeeded()
	case !it.probe:
	case next.succeeded:
		b.cause = nil
		s.offerRoom()
		s.consumer.log.Info("ferry: a probe succeeded, so the breaker closed")
	case !next.skipped:
		s.cool()
	}
	if it.probe {
		it.probe, b.probing = false, false
	}
}
