package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ferry/ferry/broker/driver"
)

// A scheduler shares one run's workers among its lanes. Only the head of a key's
// queue is ever ready, running or waiting.
type scheduler struct {
	consumer *Consumer
	cfg      *Config
	ctx      context.Context // carries Run's values and never ends
	doubt    doubt

	mu      sync.Mutex
	work    sync.Cond
	ready   readyQueue
	lanes   map[*lane]struct{}
	bytes   int
	workers []*worker
	idle    int
	spare   *item // finished items for reuse, linked by nextReady
	paused  error
	resumes int
	stall   stall
	stopped bool
}

type worker struct {
	message  Message
	deadline time.Time // of the running attempt; zero when idle
	exited   chan struct{}
}

func newScheduler(ctx context.Context, c *Consumer) *scheduler {
	s := &scheduler{consumer: c, cfg: &c.cfg, ctx: ctx, lanes: map[*lane]struct{}{}}
	s.work.L = &s.mu
	return s
}

// stop ends the workers. It leaves behind only those in a handler that has ignored its context.
func (s *scheduler) stop() {
	s.mu.Lock()
	s.stopped = true
	var exiting []chan struct{}
	for _, w := range s.workers {
		if w.deadline.IsZero() {
			exiting = append(exiting, w.exited)
		}
	}
	s.work.Broadcast()
	s.mu.Unlock()
	for _, exited := range exiting {
		<-exited
	}
}

// wake finds a worker for the ready queue, starting one if the bound allows.
// Each worker that takes an item wakes the next, so one call serves any number.
func (s *scheduler) wake() {
	switch {
	case s.ready.head == nil || s.paused != nil || s.stopped:
	case s.idle > 0:
		s.work.Signal()
	case len(s.workers) < s.cfg.Spec.Concurrency:
		w := &worker{exited: make(chan struct{})}
		s.workers = append(s.workers, w)
		go s.runWorker(w)
	}
}

func (s *scheduler) runWorker(w *worker) {
	var it *item
	defer func() {
		if it == nil {
			close(w.exited)
			return
		}
		if fault := recover(); fault != nil { // not a handler's, which Handle recovers
			panic(fault)
		}
		// The handler ended the goroutine, as t.FailNow does. That is a failed attempt.
		next := s.judge(it, &w.message, errors.New("the handler called runtime.Goexit"))
		s.mu.Lock()
		defer s.mu.Unlock()
		s.conclude(w, it, next)
		go s.runWorker(w)
	}()
	s.mu.Lock()
	for it = s.take(); it != nil; it = s.take() {
		now := time.Now()
		w.deadline = now.Add(s.cfg.Spec.Timeout)
		s.mu.Unlock()
		next := s.attempt(it, &w.message, now)
		s.mu.Lock()
		s.conclude(w, it, next)
	}
	s.mu.Unlock()
}

// take waits for an item that may start. It returns nil when the run is over.
func (s *scheduler) take() *item {
	for !s.stopped {
		if s.ready.head == nil || s.paused != nil {
			s.idle++
			s.work.Wait()
			s.idle--
			continue
		}
		it := s.ready.pop()
		l := it.lane
		l.ready--
		if l.mayStart() {
			l.busy++
			l.worked = true
			l.offerRoom()
			s.wake()
			return it
		}
	}
	return nil
}

// conclude carries out what follows an attempt.
func (s *scheduler) conclude(w *worker, it *item, next outcome) {
	w.deadline, w.message.Body, w.message.Headers = time.Time{}, nil, nil
	l := it.lane
	if next.leaveKey {
		s.leaveKey(it)
	}
	switch {
	case l.closed:
	case next.finished:
		s.stall.deferrals = 0
		s.finish(it)
	case next.handOff != nil:
		s.startHandOff(it, next.handOff)
	case next.pause && next.resumes == s.resumes:
		it.trouble.paused = true
	case next.pause: // resumed already
		it.trouble = &trouble{}
		s.makeReady(it)
	case next.wait > 0:
		s.after(it, next.wait, func() { s.makeReady(it); s.wake() })
	case !next.release:
		s.makeReady(it)
	}
	l.leave()
}

// admit takes in a fetched delivery.
func (s *scheduler) admit(l *lane, d *driver.Delivery, key string, size int, now time.Time) {
	it := s.spare
	if it == nil {
		it = new(item)
	} else {
		s.spare = it.nextReady
	}
	it.Delivery, it.lane, it.key, it.size, it.renewed, it.nextReady = *d, l, key, size, now, nil
	l.items.add(it)
	s.bytes += size
	if key != "" {
		before := l.tails[key]
		l.tails[key] = it
		if before != nil {
			before.successor = it
			return
		}
	}
	s.makeReady(it)
}

func (s *scheduler) makeReady(it *item) {
	it.lane.ready++
	s.ready.push(it)
}

// leaveKey lets the next message of an item's key go ahead.
func (s *scheduler) leaveKey(it *item) {
	if it.successor != nil {
		s.makeReady(it.successor)
	} else if it.key != "" {
		delete(it.lane.tails, it.key)
	}
	it.key, it.successor = "", nil
}

// finish queues an item's acknowledgement and forgets it.
func (s *scheduler) finish(it *item) {
	l := it.lane
	s.leaveKey(it)
	l.items.remove(it)
	if !s.cfg.Spec.AtMostOnce {
		l.queueAck(it.Receipt)
	}
	s.free(it.size)
	l.offerRoom()
	*it = item{nextReady: s.spare}
	s.spare = it
}

// free returns bytes to the budget that all lanes share.
func (s *scheduler) free(bytes int) {
	wasFull := s.bytes >= s.cfg.Spec.WindowBytes
	if s.bytes -= bytes; wasFull && s.bytes < s.cfg.Spec.WindowBytes {
		s.offerRoom()
	}
}

func (s *scheduler) offerRoom() {
	for l := range s.lanes {
		l.offerRoom()
	}
}

// after calls then, with the lock held, once a wait is over, unless the lane is ending.
func (s *scheduler) after(it *item, wait time.Duration, then func()) {
	l := it.lane
	it.trouble.timer = time.AfterFunc(wait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.mayStart() {
			then()
		}
	})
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

func (s *scheduler) health() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	problems := []error{s.stall.err(time.Now())}
	if s.paused != nil {
		problems = append(problems, fmt.Errorf("paused until Consumer.Resume, after: %w", s.paused))
	}
	for l := range s.lanes {
		for it := l.items.oldest; it != nil; it = it.newer {
			if it.trouble != nil && it.trouble.stuck != nil {
				problems = append(problems, fmt.Errorf("%s: a dead letter cannot be written, and its key waits: %w", l.tenure.Name, it.trouble.stuck))
				break
			}
		}
	}
	for _, w := range s.workers {
		if !w.deadline.IsZero() && time.Since(w.deadline) > s.cfg.Spec.Timeout {
			problems = append(problems, fmt.Errorf("a handler has run for over twice its Timeout of %v: it must return when its context ends", s.cfg.Spec.Timeout))
			break
		}
	}
	return errors.Join(problems...)
}
