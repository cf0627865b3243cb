package broker

import (
	"context"
	"slices"
	"sync"
)

// Publication is one call to Publish or PublishAsync, as its middleware sees it.
type Publication struct {
	// System names the broker, such as "kafka". It is empty before an outbox.
	System string
	// Async means that the wrapped publisher returns once the message is queued.
	Async bool

	mu      sync.Mutex
	hooks   []func(error)
	reached bool // the messages got past the middleware
	pending int  // messages queued and not yet reported
	ended   bool // the middleware has returned
	fired   bool
	err     error
}

type publicationKey struct{}

// PublicationFrom returns the call that a publish middleware's context belongs to, or nil.
func PublicationFrom(ctx context.Context) *Publication {
	p, _ := ctx.Value(publicationKey{}).(*Publication)
	return p
}

// OnOutcome calls fn once with the call's final result: as Publish returns, or
// when the broker has answered a PublishAsync. The last added is called first.
func (p *Publication) OnOutcome(fn func(error)) {
	p.mu.Lock()
	fired, err := p.fired, p.err
	if !fired {
		p.hooks = append(p.hooks, fn)
	}
	p.mu.Unlock()
	if fired {
		fn(err)
	}
}

func (p *Publication) into(ctx context.Context) context.Context {
	return context.WithValue(ctx, publicationKey{}, p)
}

// reach notes that messages got past the middleware, and how many results are to come.
func (p *Publication) reach(results int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reached = true
	p.pending += results
}

func (p *Publication) wasReached() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.reached
}

// result takes the outcome of one queued message.
func (p *Publication) result(err error) { p.advance(err, func() { p.pending-- }) }

// end takes what the middleware returned.
func (p *Publication) end(err error) { p.advance(err, func() { p.ended = true }) }

func (p *Publication) advance(err error, step func()) {
	p.mu.Lock()
	if step(); p.err == nil {
		p.err = err
	}
	var hooks []func(error)
	if p.ended && p.pending == 0 {
		hooks, p.hooks, p.fired = p.hooks, nil, true
	}
	err = p.err
	p.mu.Unlock()
	for _, fn := range slices.Backward(hooks) {
		fn(err)
	}
}
