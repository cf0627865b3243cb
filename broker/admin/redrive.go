// Package admin operates on a broker's groups and dead letters, through any driver.
package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/backoff"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/send"
	"github.com/ferry/ferry/broker/internal/wire"
)

const (
	// quiet is how long without a letter means that there are no more, where the
	// broker's count cannot say. The first may take longer, behind joining.
	quiet      = 3 * time.Second
	firstQuiet = 20 * time.Second
	callLimit  = 30 * time.Second
)

// RedriveConfig names the group whose dead letters go back to it.
type RedriveConfig struct {
	Topic, Group string
	// Options are the subscription's, if it has any.
	Options []driver.Option
	// DeadLetterTopic is <Topic>.<Group>.dlq by default. It may be shared with other groups.
	DeadLetterTopic string
	// Logger is slog.Default if nil.
	Logger *slog.Logger
}

// RedriveResult counts what a redrive did.
type RedriveResult struct {
	// Moved letters went back to the group. Skipped ones are other groups', and stay for them.
	Moved, Skipped int
	// Remaining is how many letters the broker still counts as unread, which
	// includes those that failed again. It is -1 if the broker cannot tell.
	Remaining int64
}

// Redrive returns a group's dead letters to that group alone, with fresh
// attempts and each key's letters in order. It returns when none is left; one
// that fails again meanwhile waits for the next call.
//
// A letter is acknowledged only once its copy is confirmed, so an interruption
// loses nothing. Run one at a time for a group.
func Redrive(ctx context.Context, bus *broker.Bus, cfg RedriveConfig) (RedriveResult, error) {
	r := &redrive{cfg: cfg, driver: bus.Driver(), run: rand.Text(), held: map[letter]bool{}}
	r.result.Remaining = -1
	err := r.do(ctx)
	if err != nil {
		err = fmt.Errorf("ferry: redriving topic %.200q, group %.200q: %w", cfg.Topic, cfg.Group, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.result, err
}

type redrive struct {
	cfg     RedriveConfig
	driver  driver.Driver
	layout  *wire.Layout
	run     string // marks this run's copies, so that it does not chase them
	private *send.Pipeline
	topics  *send.Topics
	stop    context.CancelCauseFunc

	mu       sync.Mutex
	result   RedriveResult
	held     map[letter]bool // this run's own copies, which have come back
	active   int
	lastSeen time.Time
}

// A letter tells dead letters apart, even on a broker without positions.
type letter struct {
	id     string
	failed int64
}

// readerName is the group under which a group's letters are read. Brokers store
// it as that reader's cursor, so it never changes.
func readerName(topic, group string) string {
	sum := sha256.Sum256([]byte(topic + "\x00" + group))
	return "ferry-redrive-" + hex.EncodeToString(sum[:8])
}

func (r *redrive) do(ctx context.Context) error {
	cfg := &r.cfg
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	cfg.DeadLetterTopic = cmp.Or(cfg.DeadLetterTopic, wire.DeadLetterTopic(cfg.Topic, cfg.Group))
	if err := cmp.Or(wire.CheckName("Topic", cfg.Topic), wire.CheckName("Group", cfg.Group),
		wire.CheckName("DeadLetterTopic", cfg.DeadLetterTopic)); err != nil {
		return err
	}
	abilities := r.driver.Abilities()
	for _, option := range cfg.Options {
		if option == nil || option.System() != abilities.System {
			return driver.Errorf(broker.ErrUnsupported, "one of the Options is not for %s: remove it", abilities.System)
		}
	}
	r.layout = wire.NewLayout(abilities.Binding)
	opening, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	sender, err := r.driver.Private(opening, driver.GroupSpec{Topic: cfg.Topic, Name: cfg.Group, Options: cfg.Options, Logger: cfg.Logger})
	if err != nil {
		return err
	}
	spec := driver.GroupSpec{
		Topic: cfg.DeadLetterTopic, Name: readerName(cfg.Topic, cfg.Group), Unordered: true, Inspect: true,
		Concurrency: 64, Window: 1024, WindowBytes: 64 << 20, Timeout: callLimit, Hold: callLimit, Drain: 10 * time.Second,
		Logger: cfg.Logger.With("topic", cfg.DeadLetterTopic),
	}
	group, err := r.driver.Group(opening, spec)
	if errors.Is(err, broker.ErrNotFound) {
		return driver.Errorf(err, "the dead-letter topic %q does not exist: set DeadLetterTopic to the one in the group's policy", spec.Topic)
	}
	if err != nil {
		return err
	}
	r.private, r.topics = send.New(sender, send.DefaultTimeout), send.NewTopics(r.driver, send.DefaultTimeout)
	err = r.consume(ctx, spec, group)

	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), spec.Drain)
	defer cancel()
	if left, countErr := group.Backlog(closing); countErr == nil {
		r.locked(func() { r.result.Remaining = left })
	}
	return errors.Join(err, r.private.Close(closing), r.topics.Close(closing), group.Close(closing))
}

func (r *redrive) consume(ctx context.Context, spec driver.GroupSpec, group driver.Group) error {
	backlog, err := r.backlog(ctx, group)
	if err != nil || backlog == 0 {
		return err
	}
	finished := errors.New("finished")
	ctx, r.stop = context.WithCancelCause(ctx)
	consumer := engine.New(engine.Config{Spec: spec, Group: group, Layout: r.layout, Keyed: true, Handle: r.handle})
	var watcher sync.WaitGroup
	watcher.Go(func() { r.stop(cmp.Or(r.watch(ctx, group, consumer), finished)) })
	err = consumer.Run(ctx)
	watcher.Wait()
	if cause := context.Cause(ctx); !errors.Is(cause, finished) {
		return errors.Join(cause, err)
	}
	return err
}

func (r *redrive) backlog(ctx context.Context, group driver.Group) (int64, error) {
	if r.driver.Abilities().BacklogTrails {
		return -1, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	return group.Backlog(ctx)
}

// watch returns once only this run's own copies are left.
func (r *redrive) watch(ctx context.Context, group driver.Group, consumer *engine.Consumer) error {
	began := time.Now()
	for backoff.Sleep(ctx, 100*time.Millisecond) {
		var held, active int
		var lastSeen time.Time
		// Before the count, so that every letter held is in it.
		r.locked(func() { held, active, lastSeen = len(r.held), r.active, r.lastSeen })
		backlog, err := r.backlog(ctx, group)
		switch {
		case err != nil:
			return err
		case active > 0:
		case backlog >= 0 && backlog <= int64(held):
			return nil
		case lastSeen.IsZero() && backlog > 0 && time.Since(began) < firstQuiet:
		case r.quietSince(began):
			return consumer.Health()
		}
	}
	return nil
}

func (r *redrive) quietSince(began time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.active == 0 && min(time.Since(began), time.Since(r.lastSeen)) > quiet
}

func (r *redrive) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// keep leaves a letter unacknowledged for the rest of the run.
func keep(why error) error { return broker.Defer(why, 24*time.Hour) }

func (r *redrive) handle(ctx context.Context, m *engine.Message) error {
	ctx, cancel := context.WithDeadline(ctx, m.Deadline)
	defer cancel()
	r.locked(func() { r.active++ })
	defer r.locked(func() { r.active, r.lastSeen = r.active-1, time.Now() })

	failure, known := wire.ReadFailure(m.Headers)
	// A letter that the broker itself dead-lettered names no group, but the topic may.
	ours := failure.Topic == r.cfg.Topic && failure.Group == r.cfg.Group ||
		!known && r.cfg.DeadLetterTopic == wire.DeadLetterTopic(r.cfg.Topic, r.cfg.Group)
	var err error
	count := &r.result.Skipped
	switch {
	case m.Redrive == r.run:
		r.locked(func() { r.held[letter{m.ID, failure.Last.UnixNano()}] = true })
		return keep(errors.New("this redrive has had the letter already"))
	case ours:
		count, err = &r.result.Moved, r.private.PublishOne(ctx, new(r.layout.ForRedrive(m.Raw, &m.Received, r.run)))
	case !r.driver.Abilities().History: // acknowledging removes it for its own group too, so put it back first
		var p *send.Pipeline
		if p, err = r.topics.Get(ctx, driver.TopicSpec{Name: r.cfg.DeadLetterTopic, DeadLetters: true}); err == nil {
			err = p.PublishOne(ctx, new(r.layout.ForRotation(m.Raw, &m.Received, r.run)))
		}
	}
	if err != nil {
		r.stop(fmt.Errorf("the letter %.200q stays where it is: %w", m.ID, err))
		return keep(err)
	}
	r.locked(func() { *count++ })
	return nil
}
