package engine

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ferry/ferry/internal/backoff"
)

// recovery is how long after consuming resumes the repeats that a fault caused
// are taken to have come and gone. They are the oldest messages, so they come first.
const recovery = time.Minute

// A doubt remembers a lane that ended mid-run without settling what it had
// finished, so that Run does not promise a restart without repeats.
type doubt struct {
	mu      sync.Mutex
	cause   error
	resumed time.Time // when a lane was next accepted
}

func (d *doubt) raise(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cause, d.resumed = cause, time.Time{}
}

func (d *doubt) resume() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cause != nil && d.resumed.IsZero() {
		d.resumed = time.Now()
	}
}

// remains returns the doubt unless the group has recovered or is known to have
// nothing left to repeat. A backlog that cannot be counted exactly proves nothing.
func (d *doubt) remains(ctx context.Context, cfg *Config) error {
	group, spec := cfg.Group, &cfg.Spec
	d.mu.Lock()
	cause, resumed := d.cause, d.resumed
	d.mu.Unlock()
	if cause == nil || spec.AtMostOnce || (!resumed.IsZero() && time.Since(resumed) > recovery) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	// A broker may be unable to count until it has noticed that this member left.
	giveUp := time.Now().Add(min(time.Second, spec.Drain/10))
	backlog, err := group.Backlog(ctx)
	for err == nil && backlog < 0 && time.Now().Before(giveUp) && backoff.Sleep(ctx, 50*time.Millisecond) {
		backlog, err = group.Backlog(ctx)
	}
	if err == nil && backlog == 0 && !cfg.BacklogTrails {
		return nil
	}
	return fmt.Errorf("after an earlier fault, some messages may be handled again: %w", cause)
}
