package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/send"
	"github.com/ferry/ferry/broker/internal/wire"
	"github.com/ferry/ferry/internal/backoff"
)

const (
	// quiet is how long without a letter means that there are no more, where the
	// broker's count cannot say. The first may take longer, behind joining.
	quiet      = 3 * time.Second
	firstQuiet = 20 * time.Second
)

// drainLetters redrives all of a group's letters through the basic driver
// contract, for a driver that is not [driver.Operable].
func (c *Client) drainLetters(ctx context.Context, s Selection) (Result, error) {
	r := &drain{cfg: s, log: c.cfg.Logger, driver: c.driver, layout: c.layout, run: rand.Text(), held: map[sighting]bool{}}
	err := r.do(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.result, err
}

type drain struct {
	cfg     Selection
	log     *slog.Logger
	driver  driver.Driver
	layout  *wire.Layout
	run     string // marks this run's copies, so that it does not chase them
	private *send.Pipeline
	topics  *send.Topics
	stop    context.CancelCauseFunc

	mu       sync.Mutex
	result   Result
	held     map[sighting]bool // this run's own copies, which have come back
	active   int
	lastSeen time.Time
}

// A sighting tells dead letters apart, even on a broker without positions.
type sighting struct {
	id     string
	failed int64
}

func (r *drain) do(ctx context.Context) error {
	cfg := &r.cfg
	opening, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	sender, err := r.driver.Private(opening, driver.GroupSpec{Topic: cfg.Topic, Name: cfg.Group, Options: cfg.Options, Logger: r.log})
	if err != nil {
		return err
	}
	spec := driver.GroupSpec{
		Topic: cfg.DeadLetterTopic, Name: readerName(cfg.Topic, cfg.Group), Unordered: true, Inspect: true,
		Concurrency: 64, Window: 1024, WindowBytes: 64 << 20, Timeout: callLimit, Hold: callLimit, Drain: 10 * time.Second,
		Logger: r.log.With("topic", cfg.DeadLetterTopic),
	}
	group, err := r.driver.Group(opening, spec)
	if errors.Is(err, broker.ErrNotFound) {
		return errNoLetters(spec.Topic)
	}
	if err != nil {
		return err
	}
	r.private, r.topics = send.New(sender, send.DefaultTimeout), send.NewTopics(r.driver, send.DefaultTimeout)
	err = r.consume(ctx, spec, group)

	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), spec.Drain)
	defer cancel()
	if left, countErr := group.Backlog(closing); countErr == nil {
		r.locked(func() { r.result.Remaining = known(left) })
	}
	return errors.Join(err, r.private.Close(closing), r.topics.Close(closing), group.Close(closing))
}

func (r *drain) consume(ctx context.Context, spec driver.GroupSpec, group driver.Group) error {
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

func (r *drain) backlog(ctx context.Context, group driver.Group) (int64, error) {
	if r.driver.Abilities().BacklogTrails {
		return -1, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	return group.Backlog(ctx)
}

// watch returns once only this run's own copies are left.
func (r *drain) watch(ctx context.Context, group driver.Group, consumer *engine.Consumer) error {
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

func (r *drain) quietSince(began time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.active == 0 && min(time.Since(began), time.Since(r.lastSeen)) > quiet
}

func (r *drain) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// keep leaves a letter unacknowledged for the rest of the run.
func keep(why error) error { return broker.Defer(why, 24*time.Hour) }

func (r *drain) handle(ctx context.Context, m *engine.Message) error {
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
		r.locked(func() { r.held[sighting{m.ID, failure.Last.UnixNano()}] = true })
		return keep(errors.New("this redrive has had the letter already"))
	case ours:
		count, err = &r.result.Done, r.private.PublishOne(ctx, new(r.layout.ForRedrive(m.Raw, &m.Received, r.run)))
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
