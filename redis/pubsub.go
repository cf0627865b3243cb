package redis

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"strings"
	"sync"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/shard"
)

// framePrefix starts a payload that carries headers, which Pub/Sub itself lacks.
// A "name: value" line follows for each, then an empty line, then the body.
const framePrefix = "ferry/1\n"

func fitsFrame(h driver.Header) bool {
	return !strings.ContainsAny(h.Name, ":\n") && !strings.Contains(h.Value, "\n")
}

func frame(r *driver.Record) []byte {
	payload := append(make([]byte, 0, len(r.Body)+512), framePrefix...)
	for _, h := range r.Headers {
		payload = append(append(append(append(payload, h.Name...), ": "...), h.Value...), '\n')
	}
	return append(append(payload, '\n'), r.Body...)
}

// unframe takes anything but a whole frame to be a bare body.
func unframe(payload string) driver.Delivery {
	d := driver.Delivery{Position: driver.Position{Offset: -1}}
	rest, ok := strings.CutPrefix(payload, framePrefix)
	for ok {
		var line string
		if line, rest, ok = strings.Cut(rest, "\n"); ok && line == "" {
			d.Body = []byte(rest)
			return d
		}
		name, value, isHeader := strings.Cut(strings.Clone(line), ": ")
		d.Headers, ok = append(d.Headers, driver.Header{Name: name, Value: value}), ok && isHeader
	}
	d.Headers, d.Body = nil, []byte(payload)
	return d
}

type channelSender struct {
	d              *Driver
	channel, doing string
}

func newChannelSender(d *Driver, topic string, e Existing) *channelSender {
	return &channelSender{d: d, channel: cmp.Or(e.Name, topic), doing: fmt.Sprintf("publish to %q", topic)}
}

func (s *channelSender) Traits() driver.Traits { return driver.Traits{Prefix: true} }

func (s *channelSender) Check(r *driver.Record, spare int) error {
	return checkSize(r, spare+len(framePrefix)+len(": \n")*len(r.Headers)+1, s.d.cfg.MaxMessageBytes)
}

func (s *channelSender) Send(ctx context.Context, records []driver.Record) []error {
	tx := newTransaction(ctx, len(records))
	for i := range records {
		tx.add(ctx, "publish", &s.channel, frame(&records[i]))
	}
	if _, err := s.d.exec(ctx, tx, s.channel, s.doing, 0); err != nil {
		return driver.FailAll(len(records), err)
	}
	return nil
}

// channelGroup is a group on a channel. A channel gives every subscriber every
// message, so only the member with the group's one lease subscribes, and the
// others stand by.
type channelGroup struct {
	d       *Driver
	spec    driver.GroupSpec
	channel string
	leases  *leases

	mu sync.Mutex
	// early joined with the group's opening, since nothing else keeps what is published before Run.
	early *channelMember
}

func newChannelGroup(ctx context.Context, d *Driver, spec driver.GroupSpec, src source) (driver.Group, error) {
	switch {
	case !spec.AtMostOnce:
		return nil, driver.Errorf(driver.ErrUnsupported, "redis: Pub/Sub keeps nothing: set AtMostOnce, or remove mode=pubsub to use streams")
	case !spec.Start.Time.IsZero():
		return nil, driver.Errorf(driver.ErrUnsupported, "redis: Pub/Sub has no history to start in: remove Start, or mode=pubsub")
	case src.BodyField != "":
		return nil, driver.Errorf(driver.ErrUnsupported, "redis: a Pub/Sub message has no fields: remove BodyField")
	}
	g := &channelGroup{d: d, spec: spec, channel: cmp.Or(src.Name, spec.Topic)}
	names := topic{base: keyPrefix + "{" + url.QueryEscape(g.channel) + "}:channel"}
	g.leases = &leases{d: d, key: names.groupKey(src.group, "leases"), bell: names.groupKey(src.group, "bell"), shards: 1}
	var err error
	if g.early, err = g.join(ctx); err != nil {
		return nil, err
	}
	return g, nil
}

func (g *channelGroup) takeEarly() *channelMember {
	g.mu.Lock()
	defer g.mu.Unlock()
	m := g.early
	g.early = nil
	return m
}

func (g *channelGroup) Join(ctx context.Context) (driver.Member, error) {
	if m := g.takeEarly(); m != nil {
		return m, nil
	}
	m, err := g.join(ctx)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (g *channelGroup) Backlog(context.Context) (int64, error) { return -1, nil }

func (g *channelGroup) Close(ctx context.Context) error {
	if m := g.takeEarly(); m != nil {
		return m.Close(ctx)
	}
	return nil
}

type channelMember struct {
	*membership
	group *channelGroup
	// ready receives once this member or another is listening, or why this one cannot.
	ready chan error
}

// join returns once the group has a listener, or another member has the lease.
func (g *channelGroup) join(ctx context.Context) (*channelMember, error) {
	m := &channelMember{group: g, ready: make(chan error, 1)}
	var err error
	if m.membership, err = enter(ctx, g.leases, m, m.openLane, func(string) {}); err != nil {
		return nil, err
	}
	select {
	case err = <-m.ready:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		_ = m.Close(ctx) // The first failure is the one to report.
		return nil, err
	}
	return m, nil
}

func (m *channelMember) report(err error) {
	select {
	case m.ready <- err:
	default:
	}
}

// Sync is the group's store, watched for the news that join awaits.
func (m *channelMember) Sync(ctx context.Context, r shard.Request) (shard.View, error) {
	view, err := m.group.leases.Sync(ctx, r)
	if err != nil || (view.Tokens[0] != "" && !strings.HasPrefix(view.Tokens[0], r.Member)) {
		m.report(err)
	}
	return view, err
}

// channelLane buffers little. The rest waits in the server, which disconnects a
// subscriber that passes its client-output-buffer-limit.
type channelLane struct {
	tenure   driver.Tenure
	sub      *subscription
	payloads chan string
}

func (m *channelMember) openLane(ctx context.Context, _ shard.Lease) (driver.Lane, error) {
	g := m.group
	sub := newSubscription(g.d, g.d.client.Subscribe, g.channel)
	err := sub.open(ctx)
	m.report(err)
	if err != nil {
		sub.close()
		return nil, err
	}
	l := &channelLane{sub: sub, payloads: make(chan string, 16)}
	l.tenure.Name = g.spec.Topic
	sub.listen(func(payload string) {
		select {
		case l.payloads <- payload:
		case <-sub.life.Done():
		}
	}, func(cause error) {
		g.spec.Logger.Warn("redis: the subscription broke, so messages may have been missed", "channel", g.channel, "error", cause)
	})
	return l, nil
}

func (l *channelLane) Tenure() *driver.Tenure { return &l.tenure }

func (l *channelLane) Fetch(ctx context.Context, dst []driver.Delivery, maxBytes int) (n int, _ error) {
	for n == 0 || (n < len(dst) && maxBytes > 0 && len(l.payloads) > 0) {
		select {
		case payload := <-l.payloads:
			dst[n] = unframe(payload)
			n, maxBytes = n+1, maxBytes-len(payload)
		case <-ctx.Done():
			return n, ctx.Err()
		}
	}
	return n, nil
}

func (l *channelLane) Ack(context.Context, []driver.Receipt) error { return nil }

func (l *channelLane) Close(context.Context, []driver.Receipt) error {
	l.sub.close()
	return nil
}
