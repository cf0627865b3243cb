package middleware

import (
	"cmp"
	"errors"
	"time"

	"github.com/ferry/ferry/broker"
)

// Breaker keeps an outage from emptying a topic into its dead-letter topic. The
// defaults are 5 Failures, a Cooldown of 5s and a MaxOpen of 1h. Each subscription
// has a breaker of its own.
func Breaker(b broker.Breaker) broker.Middleware {
	b.Failures, b.Cooldown, b.MaxOpen = cmp.Or(b.Failures, 5), cmp.Or(b.Cooldown, 5*time.Second), cmp.Or(b.MaxOpen, time.Hour)
	return broker.Middleware{Policy: func(p *broker.Policy) { p.Breaker = b }}
}

// RateLimit lets each subscription in each process start perSecond attempts a
// second, and burst of them at once after a lull. Waiting messages take no
// worker, and none of their Timeout.
func RateLimit(perSecond float64, burst int) broker.Middleware {
	return broker.Middleware{Policy: func(p *broker.Policy) {
		if p.Rate, p.Burst = perSecond, burst; perSecond <= 0 {
			p.Refuse(errors.New("middleware.RateLimit needs a positive rate: Consumer.Pause stops a subscription"))
		}
	}}
}
