package replica

import (
	"context"
	"time"

	"github.com/ferry/ferry/internal/backoff"
)

// CatchUp waits until the rows reflect every record confirmed before the call.
func (r *Replica) CatchUp(ctx context.Context) error {
	for failures := 1; ; failures++ {
		var p *pass
		if err := r.await(ctx, func() bool { p = r.serving; return r.trouble == nil }); err != nil {
			return err
		}
		err := r.reach(ctx, p)
		if err == nil {
			return nil
		}
		if !backoff.Sleep(ctx, backoff.Delay(failures, 20*time.Millisecond, time.Second)) {
			return explain(ctx, err)
		}
	}
}

// reach waits for a pass to get to the present end of the log. A gap on the way
// may be a record that was replaced by one beyond that end, whose key would seem
// to be missing or old. So the end is asked for again until a round meets no gap.
func (r *Replica) reach(ctx context.Context, p *pass) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()
	for {
		before := r.gaps(p)
		asking, cancel := context.WithTimeout(ctx, requestTimeout)
		ends, err := p.reader.Ends(asking)
		cancel()
		if err != nil {
			return err
		}
		for partition, end := range ends {
			if err := r.reachIn(ctx, p, partition, end); err != nil {
				return err
			}
		}
		if r.gaps(p) == before {
			return context.Cause(p.life)
		}
	}
}

func (r *Replica) gaps(p *pass) int {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return p.gaps
}

// reachIn waits for one partition. No record may come to say that its last ones
// were removed, so whenever reading stands still it asks whether any are left.
func (r *Replica) reachIn(ctx context.Context, p *pass, partition int, end int64) error {
	for stalls, from := 1, int64(-1); from < end; {
		patience, cancel := context.WithTimeout(ctx, backoff.Delay(stalls, 25*time.Millisecond, time.Second))
		err := r.await(patience, func() bool {
			last := from
			from = p.next[partition]
			return from > last
		})
		cancel()
		if err == nil {
			continue
		}
		if ctx.Err() != nil || r.life.Err() != nil {
			return err
		}
		stalls++
		asking, cancel := context.WithTimeout(ctx, requestTimeout)
		empty, err := p.reader.Empty(asking, partition, from, end)
		cancel()
		if err != nil {
			return err
		}
		if empty {
			r.update(func() { p.advance(partition, end) })
		}
	}
	return nil
}
