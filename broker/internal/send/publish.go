package send

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/wire"
)

// A call is one caller waiting for its entries.
type call struct {
	entries   []entry
	single    [1]entry
	pending   int
	abandoned bool
	done      chan struct{}
}

// Publish sends n records and waits. It returns nil, or a result for each.
//
// build fills in record i. If it fails, it still sets the Key, so that the
// key's later records are held back; its error is taken as a result.
func (p *Pipeline) Publish(ctx context.Context, n int, build func(i int, r *driver.Record) error) []error {
	c := &call{done: make(chan struct{})}
	if c.entries = c.single[:]; n != 1 {
		c.entries = make([]entry, n)
	}
	now := time.Now()
	heads := c.prepare(build, now)

	p.mu.Lock()
	var ahead []*entry // asynchronous entries of the call's keys, which it must not overtake
	for e := heads.head; e != nil && len(p.tails) > 0; e = e.link {
		if tail := p.tails[e.record.Key]; tail != nil {
			ahead = append(ahead, tail)
		}
	}
	blocked := func() bool {
		ahead = slices.DeleteFunc(ahead, func(e *entry) bool { return e.state == settled })
		return len(ahead) > 0 || p.waiting.full()
	}
	if err := p.admit(ctx, now, blocked); err != nil || c.pending == 0 {
		p.mu.Unlock()
		return c.results(err)
	}
	for i := range c.entries {
		if e := &c.entries[i]; e.state == queued {
			p.waiting.add(e)
			p.enrol(e)
		}
	}
	for heads.head != nil {
		p.ready.push(heads.pop())
	}
	p.wake()
	p.mu.Unlock()

	select {
	case <-c.done:
		return c.results(nil)
	case <-ctx.Done():
		p.mu.Lock()
		defer p.mu.Unlock()
		c.abandoned = true
		return c.results(Rejected(ctx.Err()))
	}
}

// PublishOne checks and sends a copy of another record, which may use all the room there is.
func (p *Pipeline) PublishOne(ctx context.Context, record *driver.Record) error {
	errs := p.Publish(ctx, 1, func(_ int, r *driver.Record) error {
		*r = *record
		return p.Check(r, 0)
	})
	if errs != nil {
		return errs[0]
	}
	return nil
}

// prepare builds the entries, chains them by key and returns the heads.
func (c *call) prepare(build func(int, *driver.Record) error, now time.Time) (heads queue) {
	var last map[string]*entry
	if len(c.entries) > 1 {
		last = make(map[string]*entry, min(len(c.entries), 1024))
	}
	for i := range c.entries {
		e := &c.entries[i]
		e.err = build(i, &e.record)
		key := e.record.Key
		before := last[key]
		if before != nil && before.err != nil {
			if e.state = settled; e.err == nil {
				e.err = behind(before.err)
			}
			continue
		}
		if key != "" && last != nil {
			last[key] = e
		}
		if e.err != nil {
			e.state = settled
			continue
		}
		e.call, e.since, e.size = c, now, wire.Size(key, e.record.Headers, e.record.Body)
		c.pending++
		if before != nil {
			before.successor = e
		} else {
			heads.push(e)
		}
	}
	return heads
}

// results reports each entry as it stands, with unsent as the result of those still queued.
func (c *call) results(unsent error) []error {
	var errs []error
	for i := range c.entries {
		err := c.entries[i].err
		switch c.entries[i].state {
		case queued:
			err = unsent
		case sending:
			err = Unknown(errors.Unwrap(unsent))
		case settled:
		}
		if err != nil {
			if errs == nil {
				errs = make([]error, len(c.entries))
			}
			errs[i] = err
		}
	}
	return errs
}

// Enqueue queues a record that has passed Check behind the others of its key,
// waiting only for room. If it returns nil, done gets the result exactly once.
func (p *Pipeline) Enqueue(ctx context.Context, record *driver.Record, done func(error)) error {
	e := &entry{record: *record, done: done, since: time.Now(), size: wire.Size(record.Key, record.Headers, record.Body)}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.admit(ctx, e.since, p.async.full); err != nil {
		return err
	}
	p.async.add(e)
	p.enrol(e)
	before := p.tails[record.Key]
	if record.Key != "" {
		p.tails[record.Key] = e
	}
	if before != nil {
		before.successor = e
		return nil
	}
	p.ready.push(e)
	p.wake()
	return nil
}

// settle records an entry's result. The lock is held.
func (p *Pipeline) settle(e *entry, err error) {
	e.state, e.err = settled, err
	if c := e.call; c != nil {
		p.waiting.remove(e)
		e.cohort.left--
		if c.pending--; c.pending == 0 {
			close(c.done)
		}
		return
	}
	if e.successor == nil {
		delete(p.tails, e.record.Key)
	}
	p.queueReport(e)
}

// Report calls done as it would an entry's callback: in turn, and before any later Flush returns.
func (p *Pipeline) Report(done func(error), result error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := &entry{done: done, err: result}
	p.async.add(e)
	p.enrol(e)
	p.queueReport(e)
}

func (p *Pipeline) queueReport(e *entry) {
	p.reports.push(e)
	if !p.reporting {
		p.reporting = true
		go p.report() // Flush, and so Close, waits for its work
	}
}

// report runs callbacks one at a time, away from the flushers, so that a slow one stops no other caller.
func (p *Pipeline) report() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.reports.head != nil {
		batch := p.reports
		p.reports = queue{}
		for e := batch.head; e != nil; e = e.link {
			p.async.remove(e)
		}
		p.announce()
		p.mu.Unlock()
		for e := batch.head; e != nil; e = e.link {
			if e.done != nil {
				e.done(e.err)
			}
		}
		p.mu.Lock()
		for e := batch.head; e != nil; e = e.link {
			e.cohort.left--
		}
	}
	p.reporting = false
	p.announce()
}
