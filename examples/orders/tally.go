package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/ferry/ferry/broker"
)

// A tally counts what really happened, as the bus reports it.
type tally struct {
	mu                          sync.Mutex
	lines, malformed, confirmed int
	publishErr                  error
	groups                      []*groupTally
}

type groupTally struct {
	name                                       string
	handled, duplicates, deadLettered, retries int
	cents                                      int64
}

func newTally(groups ...string) *tally {
	t := &tally{}
	for _, name := range groups {
		t.groups = append(t.groups, &groupTally{name: name})
	}
	return t
}

func (t *tally) read(l line) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lines++; l.malformed != nil {
		t.malformed++
	}
}

func (t *tally) published(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		t.confirmed++
	} else if t.publishErr == nil {
		t.publishErr = err
	}
}

func (t *tally) count(group string, add func(*groupTally)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, g := range t.groups {
		if g.name == group {
			add(g)
		}
	}
}

func (t *tally) counting(work func(context.Context, Order) error) func(context.Context, Order) error {
	return func(ctx context.Context, o Order) error {
		err := work(ctx, o)
		if err == nil {
			t.count(broker.DeliveryFrom(ctx).Group, func(g *groupTally) { g.handled++; g.cents += o.Cents })
		}
		return err
	}
}

func (t *tally) duplicate(ctx context.Context, _ *broker.Message) {
	t.count(broker.DeliveryFrom(ctx).Group, func(g *groupTally) { g.duplicates++ })
}

func (t *tally) observe(_ context.Context, e broker.Event) {
	switch e.Step {
	case broker.Retried:
		t.count(e.Delivery.Group, func(g *groupTally) { g.retries++ })
	case broker.DeadLettered:
		t.count(e.Delivery.Group, func(g *groupTally) { g.deadLettered++ })
	}
}

// outstanding counts the confirmed orders that a group has yet to deal with.
func (t *tally) outstanding() (n int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, g := range t.groups {
		n += max(t.confirmed-g.handled-g.duplicates-g.deadLettered, 0)
	}
	return n, t.publishErr
}

// wait returns when nothing is outstanding, or nothing has moved for a minute.
func (t *tally) wait(ctx context.Context, bus *broker.Bus) error {
	for before, moved := -1, time.Now(); ; {
		left, err := t.outstanding()
		switch {
		case left == 0:
			return err
		case left != before:
			before, moved = left, time.Now()
		case time.Since(moved) > time.Minute:
			return errors.Join(fmt.Errorf("%d deliveries did not come: is another run using the topic?", left), bus.Health(ctx))
		}
		select {
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (t *tally) print(out io.Writer, input string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprintf(out, "input: %s\n%d lines: %d published, %d malformed\n\n", input, t.lines, t.confirmed, t.malformed)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "group\thandled\tduplicates\tdead-lettered\tretries\tcents")
	for _, g := range t.groups {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\n", g.name, g.handled, g.duplicates, g.deadLettered, g.retries, g.cents)
	}
	table.Flush()
}
