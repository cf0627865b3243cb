package nats

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/shard"
)

func (g *group) Join(ctx context.Context) (driver.Member, error) {
	p, err := g.ensure(ctx)
	if err != nil {
		return nil, err
	}
	m := &member{group: g, sources: p.sources, lanes: map[*lane]struct{}{}}
	if p.bucket == nil {
		m.free = make(chan source, len(p.sources))
		for _, s := range p.sources {
			m.free <- s
		}
		return m, nil
	}

	if m.leases, err = newLeases(g.driver, p.bucket, p.sources[0].topic.stream(), g.mainName(), len(p.sources)); err != nil {
		return nil, err
	}
	m.shards, err = shard.Join(ctx, shard.Config{
		Shards: len(p.sources), Lease: g.driver.cfg.Lease, Store: m.leases, Changed: m.leases.changed,
		Open: func(_ context.Context, l shard.Lease) (driver.Lane, error) {
			s := m.sources[l.Shard]
			return m.open(s, !s.delayed), nil
		},
	})
	if err != nil {
		m.leases.close(ctx)
		if errors.Is(err, driver.ErrRejected) {
			err = driver.Errorf(driver.ErrUnsupported, "%w, or give up order with Unordered", err)
		}
		return nil, err
	}
	return m, nil
}

// member either leases some of its group's consumers, or shares them all.
type member struct {
	group   *group
	sources []source

	shards *shard.Member
	leases *leases
	// free has the shared consumers that have no lane.
	free chan source

	mu    sync.Mutex
	lanes map[*lane]struct{}
}

func (m *member) Accept(ctx context.Context) (driver.Lane, error) {
	if m.shards != nil {
		return m.shards.Accept(ctx)
	}
	select {
	case s := <-m.free:
		return m.open(s, false), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (m *member) open(s source, ordered bool) *lane {
	l := newLane(m, s, ordered)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lanes[l] = struct{}{}
	return l
}

func (m *member) closed(l *lane) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, open := m.lanes[l]; open && m.shards == nil {
		m.free <- l.source
	}
	delete(m.lanes, l)
}

func (m *member) Err() error {
	err := m.group.driver.conn.err()
	if m.shards != nil {
		err = cmp.Or(err, m.shards.Err())
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.lanes {
		err = cmp.Or(err, l.err())
	}
	return err
}

func (m *member) Close(ctx context.Context) error {
	if m.shards == nil {
		return nil
	}
	defer m.leases.close(ctx)
	return m.shards.Close(ctx)
}
