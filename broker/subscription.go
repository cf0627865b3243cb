package broker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/verdict"
	"github.com/ferry/ferry/broker/internal/wire"
	"github.com/ferry/ferry/internal/backoff"
)

// Start says where a new group begins: at the earliest message retained (the
// zero value), at the Latest, or at a Time. A group that exists carries on.
type Start = driver.Start

// Subscription describes one member of a group. Topic and Group are required.
type Subscription struct {
	// Each group gets every message of the topic; its members share them. Names
	// are words of letters, digits, '_' and '-', joined by dots.
	Topic, Group string
	// Concurrency is how many handlers run at once, whatever the number of
	// partitions. The default is 16.
	Concurrency int
	// Timeout ends the context of one attempt. The default is 30s.
	Timeout time.Duration
	// Unordered gives up order per key. In return, retries of over 5s wait in
	// the broker, where they take no room and survive a restart.
	Unordered bool
	// AtMostOnce acknowledges before handling, so a crash loses messages. Core
	// NATS and Redis Pub/Sub, which keep nothing, require it. Keys are then in
	// order only within this process.
	AtMostOnce bool
	Start      Start
	// Filter keeps only messages whose Route matches a pattern: dotted words,
	// where "*" is any one word and a final ">" is one or more.
	Filter []string
	// Options belong to the driver, such as rabbit.Queue("legacy").
	Options []driver.Option
	// Middleware runs inside the bus's.
	Middleware []Middleware
	// Window is how many unfinished messages of one shard or partition are held.
	// Other keys flow past a stuck one until it is full. The default is 2,048, or
	// 256 if Unordered, and at least twice Concurrency. Some brokers cap it.
	Window int
	// WindowBytes bounds those messages' bytes, for all shards together. The default is 64 MiB.
	WindowBytes int

	outermost []Middleware // runs outside the bus's
}

// spec validates a subscription and fills in its defaults.
func (b *Bus) spec(s *Subscription) (driver.GroupSpec, error) {
	if err := b.check(s); err != nil {
		return driver.GroupSpec{}, err
	}
	concurrency, window := cmp.Or(s.Concurrency, 16), 2048
	if s.Unordered {
		window = 256
	}
	return driver.GroupSpec{
		Topic: s.Topic, Name: s.Group, Create: b.cfg.Provision,
		Unordered: s.Unordered || s.AtMostOnce, AtMostOnce: s.AtMostOnce,
		Start: s.Start, Filter: slices.Clone(s.Filter), Options: slices.Clone(s.Options),
		Concurrency: concurrency, Window: cmp.Or(s.Window, max(window, 2*concurrency)),
		WindowBytes: cmp.Or(s.WindowBytes, 64<<20),
		Timeout:     cmp.Or(s.Timeout, 30*time.Second), Drain: b.cfg.DrainTimeout,
		Logger: b.cfg.Logger.With("topic", s.Topic, "group", s.Group),
	}, nil
}

func (b *Bus) check(s *Subscription) error {
	const maxCount = 1 << 20
	if err := cmp.Or(wire.CheckName("Topic", s.Topic), wire.CheckName("Group", s.Group)); err != nil {
		return err
	}
	system := b.abilities.System
	switch {
	case min(s.Concurrency, s.Window, s.WindowBytes) < 0 || s.Timeout < 0:
		return errors.New("none of Concurrency, Timeout, Window and WindowBytes can be negative: use 0 for the default")
	case max(s.Concurrency, s.Window) > maxCount:
		return fmt.Errorf("neither Concurrency nor Window can exceed %d", maxCount)
	case s.Start.Latest && !s.Start.Time.IsZero():
		return errors.New("its Start has both Latest and a Time: choose one")
	case !b.abilities.Durable && !s.AtMostOnce:
		return driver.Errorf(ErrUnsupported, "%s keeps no messages in this mode: set AtMostOnce, or use its durable mode", system)
	case s.AtMostOnce && !b.abilities.AtMostOnce:
		return driver.Errorf(ErrUnsupported, "%s cannot promise at most once: unset AtMostOnce, and make the handler idempotent", system)
	}
	for _, pattern := range s.Filter {
		if err := wire.CheckPattern(pattern); err != nil {
			return err
		}
	}
	for _, option := range s.Options {
		if option == nil {
			return errors.New("one of the Options is nil")
		}
		if option.System() != system {
			return driver.Errorf(ErrUnsupported, "one of the Options is for %s, but the bus is on %s: remove it", option.System(), system)
		}
	}
	return nil
}

func defaultBackoff(attempt int) time.Duration {
	return backoff.Delay(attempt, 500*time.Millisecond, 30*time.Second)
}

// policy lets the middleware set a subscription's policy, and validates it.
func (b *Bus) policy(s *Subscription, middleware []Middleware) (Policy, error) {
	defaults := Policy{MaxAttempts: 5, MaxCrashes: 3, Backoff: defaultBackoff, DeadLetterTopic: wire.DeadLetterTopic(s.Topic, s.Group)}
	if s.AtMostOnce {
		defaults.MaxAttempts, defaults.Exhausted = 1, ActionDiscard
	}
	p := defaults
	for _, mw := range middleware {
		if mw.Policy != nil {
			mw.Policy(&p)
		}
	}
	p.guard(b.cfg.Logger)
	if p.DeadLetterTopic == "" || p.DeadLetterTopic == s.Topic { // a reader of shared dead letters must not feed itself
		p.DeadLetterTopic = defaults.DeadLetterTopic
	}
	switch err := cmp.Or(p.refusal, p.checkLimits(s)); {
	case err != nil:
		return p, err
	case p.MaxAttempts < 1:
		return p, fmt.Errorf("its MaxAttempts is %d: use 1 or more", p.MaxAttempts)
	case p.Exhausted > ActionPause:
		return p, fmt.Errorf("its policy has the unknown Action %d", p.Exhausted)
	case !p.usesTopic():
		return p, nil
	case !b.abilities.Durable:
		return p, driver.Errorf(ErrUnsupported, "%s keeps no dead letters in this mode: let the policy discard them", b.abilities.System)
	}
	return p, wire.CheckName("dead-letter topic", p.DeadLetterTopic)
}

func (p *Policy) checkLimits(s *Subscription) error {
	switch b := p.Breaker; {
	case p.MaxCrashes < 0 || p.MaxCrashes > engine.MaxCrashes:
		return fmt.Errorf("its MaxCrashes is %d: use 1 to %d, or 0 for no protection", p.MaxCrashes, engine.MaxCrashes)
	case p.Rate < 0 || math.IsNaN(p.Rate) || math.IsInf(p.Rate, 0) || p.Burst < 0:
		return errors.New("its Rate must be finite, and neither it nor Burst negative: use 0 for no limit")
	case b == Breaker{}:
	case b.Failures < 2 || b.Cooldown <= 0 || b.MaxOpen <= 0:
		return errors.New("its Breaker needs 2 or more Failures, and a positive Cooldown and MaxOpen")
	case s.AtMostOnce:
		return driver.Errorf(ErrUnsupported, "a breaker runs failed messages again, which AtMostOnce forbids: remove one of them")
	}
	return nil
}

// guard makes a policy's functions fall back on the defaults if they are nil or panic.
func (p *Policy) guard(log *slog.Logger) {
	wait, retryable := p.Backoff, p.Retryable
	survive := func() {
		if value := recover(); value != nil {
			log.Error("ferry: a retry policy's function failed; using the default", "error", verdict.Panicked(value))
		}
	}
	p.Backoff = func(attempt int) (d time.Duration) {
		defer survive()
		if d = defaultBackoff(attempt); wait != nil {
			d = wait(attempt)
		}
		return d
	}
	p.Retryable = func(err error) (retry bool) {
		defer survive()
		if retry = true; retryable != nil {
			retry = retryable(err)
		}
		return retry
	}
}

func (p *Policy) usesTopic() bool { return p.Exhausted == ActionDeadLetter && p.Park == nil }

// hold estimates how long a message is held if every attempt times out and waits in place.
func (p *Policy) hold(timeout time.Duration) time.Duration {
	const sampled, century = 100, 100 * 365 * 24 * time.Hour
	total, wait := float64(p.MaxAttempts)*float64(timeout), 0.0
	for attempt := 1; attempt < min(p.MaxAttempts, sampled); attempt++ {
		wait = float64(p.Backoff(attempt))
		total += wait
	}
	total += wait * float64(max(p.MaxAttempts-sampled, 0))
	return time.Duration(min(total, float64(century)))
}
