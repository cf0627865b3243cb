package middleware

import (
	"cmp"
	"context"
	"errors"

	"github.com/ferry/ferry/broker"
)

// DeadLetterPolicy says what becomes of a message that has failed for good.
type DeadLetterPolicy struct {
	// Action is broker.ActionDeadLetter by default, or ActionDiscard or ActionPause.
	Action broker.Action
	// Topic takes the dead letters. The default is <topic>.<group>.dlq. Groups may share one.
	Topic string
	// Alert is called for each message that is dead-lettered, discarded or pauses
	// its subscription. The message's key waits meanwhile, so be quick.
	Alert func(context.Context, broker.Event)
}

// DeadLetter sets the dead-letter policy. The engine does the routing, so its
// place among other middleware does not matter.
func DeadLetter(d DeadLetterPolicy) broker.Middleware {
	mw := broker.Middleware{Policy: func(p *broker.Policy) {
		if d.Topic != "" && d.Action != broker.ActionDeadLetter {
			p.Refuse(errors.New("middleware.DeadLetterPolicy has a Topic, but its Action does not use one: remove either"))
		}
		p.Exhausted, p.DeadLetterTopic = d.Action, cmp.Or(d.Topic, p.DeadLetterTopic)
	}}
	if d.Alert != nil {
		mw.Observe = func(ctx context.Context, e broker.Event) {
			if e.Step == broker.DeadLettered || e.Step == broker.Discarded || e.Step == broker.Paused {
				d.Alert(ctx, e)
			}
		}
	}
	return mw
}
