package engine

import (
	"math"
	"time"
)

// allowance is how many attempts may start together now. The lock is held.
func (s *scheduler) allowance() int {
	n := math.MaxInt
	switch {
	case s.halted():
		return 0
	case s.vigil.on && s.running > 0:
		return 0
	case s.vigil.on || s.breaker.isOpen():
		n = 1
	}
	if s.cfg.Rate > 0 {
		if wait := s.bucket.wait(s.cfg.Rate, s.cfg.Burst, s.age()); wait > 0 {
			s.wakeAfter(wait)
			return 0
		}
	}
	return n
}

// halted reports whether nothing will start until somebody resumes, or a probe is due.
func (s *scheduler) halted() bool { return s.held || s.paused != nil || s.breaker.blocks() }

// age is the scheduler's clock, which takes a third of the room of a time.Time.
func (s *scheduler) age() time.Duration { return time.Since(s.began) }

// wakeAfter looks for work again within a wait. The lock is held.
func (s *scheduler) wakeAfter(wait time.Duration) {
	at := s.age() + wait
	switch {
	case s.alarmAt != 0 && s.alarmAt <= at:
		return
	case s.alarm == nil:
		s.alarm = time.AfterFunc(wait, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.alarmAt = 0
			s.wake()
		})
	default:
		s.alarm.Reset(wait)
	}
	s.alarmAt = at
}

// A bucket limits the rate of attempts. A batch takes all that it needs at
// once, and the next waits until the debt is paid.
type bucket struct {
	spent float64
	at    time.Duration
}

func (b *bucket) wait(rate float64, burst int, now time.Duration) time.Duration {
	b.spent, b.at = max(b.spent-rate*(now-b.at).Seconds(), 0), now
	const rounding, longest = 1e-9, float64(time.Hour)
	if excess := b.spent + 1 - float64(burst); excess > rounding {
		return time.Duration(min(math.Ceil(excess/rate*float64(time.Second)), longest))
	}
	return 0
}

// hold starts or ends a pause that the application asked for.
func (s *scheduler) hold(on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = on
	s.offerRoom()
	s.wake()
}

func (s *scheduler) resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = nil
	s.resumes++
	for l := range s.lanes {
		for it := l.items.oldest; it != nil; it = it.newer {
			if it.trouble != nil && it.trouble.paused {
				it.trouble = &trouble{}
				s.makeReady(it)
			}
		}
	}
	s.wake()
}
