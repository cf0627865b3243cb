package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/ferry/ferry/broker"
)

// A trade is one run of the whole path: orders table, outbox, broker, inbox, ledger.
// In real life the shop and the ledger are two services.
type trade struct {
	db     *databases
	orders broker.Topic[Order]
	run    string // tells this run's orders from those of earlier ones
	tally  *tally
	log    *slog.Logger
}

func newTrade(db *databases, topic string, stderr io.Writer) *trade {
	run := rand.Text()
	return &trade{db, ordersOn(topic), run, newTally(run, "billing", "analytics"), slog.New(slog.NewTextHandler(stderr, nil))}
}

// conduct takes the input, and returns once both groups have dealt with all of it.
func (t *trade) conduct(ctx context.Context, url string, input io.Reader) (err error) {
	bus, err := broker.Open(ctx, url, broker.Config{Source: "shop", Provision: true, Logger: t.log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, bus.Close()) }()
	s, err := openShop(ctx, t)
	if err != nil {
		return err
	}
	l, err := openLedger(ctx, t)
	if err != nil {
		return err
	}
	if err := l.subscribe(ctx, bus); err != nil {
		return err
	}

	running, stop := context.WithCancel(ctx)
	ended := make(chan error, 2)
	go func() { ended <- bus.Run(running) }()
	go func() { ended <- s.outbox.Relay(running, bus) }()
	if err = s.take(ctx, interruptible(running, input)); err == nil {
		err = t.wait(ctx, bus, s, l)
	}
	stop()
	err = errors.Join(err, <-ended, <-ended)

	reading, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second) // an interrupted run gets its summary too
	defer cancel()
	for _, g := range t.tally.groups {
		var readErr error
		g.handled, g.cents, readErr = l.total(reading, g.name)
		err = errors.Join(err, readErr)
	}
	return err
}

// wait returns when nothing is outstanding, or nothing has moved for a minute.
func (t *trade) wait(ctx context.Context, bus *broker.Bus, s *shop, l *ledger) error {
	for before, moved := -1, time.Now(); ; {
		left := t.tally.outstanding()
		parked, err := l.writeOff(ctx)
		switch {
		case err != nil || left+parked == 0:
			return err
		case left != before:
			before, moved = left, time.Now()
		case time.Since(moved) > time.Minute:
			return errors.Join(fmt.Errorf("%d deliveries did not come: is another run using the topic?", left), bus.Health(ctx))
		case time.Since(moved) > time.Second:
			if err := s.stuck(ctx); err != nil {
				return err
			}
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
