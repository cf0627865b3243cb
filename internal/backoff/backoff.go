// Package backoff computes and waits out the pauses between tries.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Delay is the pause after the nth failure (from 1): first, doubled each time up
// to limit, less a random fifth at most so that clients spread out.
func Delay(n int, first, limit time.Duration) time.Duration {
	d := first
	for ; n > 1 && d < limit; n-- {
		d *= 2
	}
	d = min(d, limit)
	return d - rand.N(d/5+1)
}

// Sleep waits for d, and reports false if the context ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
