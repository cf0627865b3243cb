package pulsar

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/backoff"
)

// member has one consumer, and so one lane, on each partition of each feed.
type member struct {
	g     *group
	lanes chan *lane

	life context.Context
	end  context.CancelCauseFunc
	// tasks are the goroutines that tend partitions and look for new ones.
	tasks sync.WaitGroup
	// partitions counts the lanes, and detached those that have no consumer.
	partitions, detached atomic.Int32
}

var errLeft = errors.New("pulsar: the member has left")

func (g *group) Join(ctx context.Context) (driver.Member, error) {
	m := &member{g: g, lanes: make(chan *lane)}
	m.life, m.end = context.WithCancelCause(g.d.life)
	feeds := g.feeds()
	for _, f := range feeds {
		if err := m.follow(ctx, f); err != nil {
			_ = m.Close(ctx) // the first error is the one that matters
			return nil, err
		}
	}
	if g.private != nil && !slices.Contains(feeds, g.private) {
		m.tasks.Go(m.awaitPrivate)
	}
	return m, nil
}

// follow serves a feed's partitions, and any that are added later.
func (m *member) follow(ctx context.Context, f *feed) error {
	partitions, err := m.g.d.prepare(ctx, f.topic)
	if err == nil {
		err = m.serve(ctx, f, partitions, 0)
	}
	if err != nil {
		return err
	}
	m.tasks.Go(func() {
		served := len(partitions)
		m.g.d.watchPartitions(m.life, f.topic.name, served, func(partitions []string) {
			if err := m.serve(m.life, f, partitions, served); err != nil {
				m.end(err)
			}
			served = len(partitions)
		})
	})
	return nil
}

// awaitPrivate follows the private topic once someone has made it, since a
// redrive can write there from then on.
func (m *member) awaitPrivate() {
	for backoff.Sleep(m.life, m.g.d.recheck) {
		if m.g.findPrivate(m.life) == nil {
			if err := m.follow(m.life, m.g.private); err != nil {
				m.end(err)
			}
			return
		}
	}
}

// serve attaches to the partitions from first on, and tends them from then on.
func (m *member) serve(ctx context.Context, f *feed, partitions []string, first int) error {
	return each(len(partitions)-first, func(i int) error {
		l, err := m.attach(ctx, f, partitions[first+i], first+i)
		if err == nil {
			m.partitions.Add(1)
			m.tasks.Go(func() { m.tend(l) })
		}
		return err
	})
}

// tend offers a partition's lane, and a new one whenever the last was closed.
func (m *member) tend(l *lane) {
	for {
		select {
		case m.lanes <- l:
		case <-m.life.Done():
			_ = l.Close(context.Background(), nil) // it acknowledged nothing
			return
		}
		select {
		case <-l.closed:
		case <-l.tenure.Lost():
		case <-m.life.Done():
			return
		}
		var err error
		if l, err = m.replace(l); err != nil {
			m.end(err)
			return
		}
	}
}

func (m *member) replace(old *lane) (*lane, error) {
	if old.tenure.Err() != nil {
		m.detached.Add(1)
		defer m.detached.Add(-1)
	}
	select {
	case <-old.closed:
	case <-m.life.Done():
		return nil, errLeft
	}
	switch {
	case old.tenure.Err() != nil:
		// The topic may have been deleted, and attaching would bring it back unasked.
		if _, err := m.g.d.prepare(m.life, old.feed.topic); err != nil {
			return nil, err
		}
	case !old.prefetch.isShedding():
		// The engine is leaving, and coming back would take keys from the others.
		<-m.life.Done()
		return nil, errLeft
	}
	return m.attach(m.life, old.feed, old.tenure.Name, old.partition)
}

func (m *member) Accept(ctx context.Context) (driver.Lane, error) {
	select {
	case l := <-m.lanes:
		return l, nil
	case <-m.life.Done():
		return nil, context.Cause(m.life)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (m *member) Err() error {
	if m.life.Err() == nil && m.detached.Load() > 0 {
		return errDisconnected
	}
	return context.Cause(m.life)
}

func (m *member) Close(ctx context.Context) error {
	m.end(errLeft)
	return run(ctx, func() error {
		m.tasks.Wait()
		return nil
	})
}
