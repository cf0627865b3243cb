// Package middleware holds the policies that a platform team sets once for every
// service: [Retry], [DeadLetter], [Idempotent] and [Envelope]. Tracing and
// metrics are in package otelferry.
package middleware

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ferry/ferry/broker"
)

// RetryPolicy says how often and how soon a failed message is tried again. What
// it leaves unset (the attempts, the waits, the classifier) stays as the bus has it.
type RetryPolicy struct {
	// MaxAttempts counts the first attempt too. The default is 5, or one more than there are Tiers.
	MaxAttempts int
	// Initial is the first wait, 500ms by default. Each later one is Multiplier
	// times as long, 2 by default, up to Max, 30s by default.
	Initial, Max time.Duration
	Multiplier   float64
	// NoJitter makes those waits exact. Otherwise each is shortened by a random
	// fifth at most, so that messages which failed together do not return together.
	NoJitter bool
	// Tiers lists the waits outright, such as 1m, 5m and 15m. The last repeats.
	// An ordered message holds up its key meanwhile; see Subscription.Unordered.
	Tiers []time.Duration
	// Retryable is asked about errors without a verdict. False makes one permanent.
	Retryable func(error) bool
}

// Retry sets the retry policy. The engine does the retrying, so its place among
// other middleware does not matter. Subscribe refuses a policy that makes no sense.
func Retry(r RetryPolicy) broker.Middleware {
	r.Tiers = slices.Clone(r.Tiers)
	return broker.Middleware{Policy: func(p *broker.Policy) {
		if err := r.check(); err != nil {
			p.Refuse(err)
			return
		}
		switch {
		case len(r.Tiers) > 0:
			p.MaxAttempts = len(r.Tiers) + 1
			p.Backoff = func(attempt int) time.Duration { return r.Tiers[min(attempt, len(r.Tiers))-1] }
		case r.isExponential():
			p.Backoff = r.exponential
		}
		p.MaxAttempts = cmp.Or(r.MaxAttempts, p.MaxAttempts)
		if r.Retryable != nil {
			p.Retryable = r.Retryable
		}
	}}
}

func (r *RetryPolicy) isExponential() bool {
	return r.Initial != 0 || r.Max != 0 || r.Multiplier != 0 || (r.NoJitter && len(r.Tiers) == 0)
}

func (r *RetryPolicy) check() error {
	switch {
	case r.MaxAttempts < 0 || r.Initial < 0 || r.Max < 0 || (len(r.Tiers) > 0 && slices.Min(r.Tiers) < 0):
		return errors.New("middleware.RetryPolicy has a negative value: use 0 for the default")
	case r.Max != 0 && r.Max < r.Initial:
		return errors.New("middleware.RetryPolicy.Max is below Initial: raise it")
	case r.Multiplier != 0 && (r.Multiplier < 1 || math.IsNaN(r.Multiplier)):
		return errors.New("middleware.RetryPolicy.Multiplier is below 1: use 1 for a constant wait")
	case len(r.Tiers) > 0 && r.isExponential():
		return errors.New("middleware.RetryPolicy has both Tiers and Initial, Max or Multiplier: choose one")
	}
	return nil
}

func (r *RetryPolicy) exponential(attempt int) time.Duration {
	limit := cmp.Or(r.Max, max(30*time.Second, r.Initial))
	wait := limit
	grown := float64(cmp.Or(r.Initial, 500*time.Millisecond)) * math.Pow(cmp.Or(r.Multiplier, 2), float64(attempt-1))
	if grown < float64(limit) {
		wait = time.Duration(grown)
	}
	if !r.NoJitter {
		wait -= rand.N(wait/5 + 1)
	}
	return wait
}
