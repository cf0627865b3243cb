package broker

import (
	"context"
	"errors"
	"time"

	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/wire"
)

// Publisher is anything that takes messages: a Bus, or an outbox in a transaction.
type Publisher interface {
	Publish(ctx context.Context, topic string, msgs ...*Message) error
}

// PublisherFunc makes a function a Publisher.
type PublisherFunc func(ctx context.Context, topic string, msgs ...*Message) error

// Publish calls f.
func (f PublisherFunc) Publish(ctx context.Context, topic string, msgs ...*Message) error {
	return f(ctx, topic, msgs...)
}

// Handler makes one attempt at a message. Returning nil acknowledges it. The
// message is the handler's own copy, to change or keep. The context ends at the
// subscription's Timeout, when ownership is lost, or when the drain times out.
type Handler func(ctx context.Context, m *Message) error

// Middleware adds behaviour to a bus or a subscription. Nil fields are skipped.
// In a list the first is outermost, and the bus's are outside the subscription's.
type Middleware struct {
	// Publish runs once for each call, in the caller's context: before the
	// outbox, and not again in the relay. It gets stamped copies, and may set
	// their fields but must not write into a Body. A subscription's is not used.
	Publish func(Publisher) Publisher
	// Handle runs for each attempt.
	Handle func(Handler) Handler
	// HandleBatch takes Handle's place under SubscribeBatch. EachInBatch makes one.
	HandleBatch func(BatchHandler) BatchHandler
	// Policy runs once, in Subscribe. Later ones, and so the subscription's, win.
	Policy func(*Policy)
	// Observe hears what the engine did with a message other than acknowledge
	// its success. The message's key waits meanwhile, so be quick.
	Observe func(context.Context, Event)
	// Run works in the background for as long as a subscription consumes. Its
	// context ends when the drain begins, and the drain waits for it to return.
	Run func(context.Context, Member)
}

// Policy is how a subscription treats failure. Middleware sets it; the engine acts.
type Policy struct {
	// MaxAttempts counts the first attempt too. The default is 5, or 1 under AtMostOnce.
	MaxAttempts int
	// Backoff gives the wait after the nth failed attempt, from 1. The default
	// doubles from 500ms up to 30s, less a random fifth at most.
	Backoff func(attempt int) time.Duration
	// Retryable, if set, is asked about errors without a verdict. False makes one permanent.
	Retryable func(error) bool
	// Exhausted is what becomes of a message that has failed for good. The
	// default is ActionDeadLetter, or ActionDiscard under AtMostOnce.
	Exhausted Action
	// DeadLetterTopic is <topic>.<group>.dlq by default, and for a subscription to that very topic.
	DeadLetterTopic string
	// Park, if set, stores dead letters in place of that topic. It gets the
	// message as it arrived, and is called again until it returns nil.
	Park func(ctx context.Context, m *Message, f Failure) error
	// MaxCrashes is how often a message may kill the process while it runs alone,
	// before it has failed for good. The default is 3, and the most 15. Zero turns
	// this off, and with it the group's note in the broker.
	MaxCrashes int
	// Rate, if positive, is how many attempts this member starts a second. After
	// a lull, Burst may start at once; the default is 1.
	Rate  float64
	Burst int
	// Breaker is off by default. middleware.Breaker turns it on.
	Breaker Breaker
	// DropsDuplicates is set by middleware that remembers successes outside the
	// broker and skips them when they come again, which exactly-once refuses.
	DropsDuplicates bool

	refusal error
}

// Breaker stops a subscription while every message is failing, so that an outage
// spends no attempts. Errors marked Permanent, Discard or Defer do not count.
type Breaker struct {
	// Failures is how many different messages must fail, with no success between,
	// to open it. Two are enough when one of them is at its last attempt.
	Failures int
	// Cooldown is the wait before each probe, an attempt at one message. A probe
	// that succeeds closes the breaker.
	Cooldown time.Duration
	// MaxOpen is how long it stays open before a failed probe has failed for good,
	// and then the next. It frees a key that has only bad messages at its head.
	MaxOpen time.Duration
}

// Refuse makes Subscribe fail, for a middleware that cannot work as configured.
func (p *Policy) Refuse(reason error) { p.refusal = errors.Join(p.refusal, reason) }

// Action is what becomes of a message that has failed for good.
type Action uint8

const (
	// ActionDeadLetter copies it to the dead-letter topic, then acknowledges it.
	ActionDeadLetter = Action(engine.DeadLetter)
	// ActionDiscard logs it and acknowledges it.
	ActionDiscard = Action(engine.Discard)
	// ActionPause keeps it, and starts no more handlers until Consumer.Resume.
	ActionPause = Action(engine.Pause)
)

// Step is a kind of Event.
type Step uint8

// The steps. DeadLettered is reported once the copy is confirmed.
const (
	Retried      = Step(engine.Retried)
	Deferred     = Step(engine.Deferred)
	Discarded    = Step(engine.Discarded)
	Expired      = Step(engine.Expired)
	DeadLettered = Step(engine.DeadLettered)
	Paused       = Step(engine.Paused)
)

// String returns the step's name in lower case.
func (s Step) String() string {
	names := [...]string{
		Retried: "retried", Deferred: "deferred", Discarded: "discarded",
		Expired: "expired", DeadLettered: "dead-lettered", Paused: "paused",
	}
	if int(s) < len(names) && s != 0 {
		return names[s]
	}
	return "unknown"
}

// Event tells Middleware.Observe what the engine did.
type Event struct {
	Step Step
	// Delivery holds the message as it arrived, and the attempt that led here.
	Delivery Delivery
	// Err is the handler's error. It is nil for Expired.
	Err error
	// Delay is the wait before the next attempt, for Retried and Deferred.
	Delay time.Duration
}

// Failure says where and why a message was dead-lettered.
type Failure struct {
	Topic, Group string
	Position     Position
	// First and Last are the times of the first and last failed attempt.
	First, Last time.Time
	Attempts    int
	// Error is cut to 1 KiB and Stack to 4 KiB, or shorter if the dead letter
	// would not fit. Stack is that of a panic or a verdict; for a plain error it
	// lists the types in the error's chain.
	Error, Stack string
	// Cause is the error itself. Only Policy.Park gets it.
	Cause error
}

// FailureOf reads the failure from a message that came from a dead-letter topic.
func FailureOf(m *Message) (Failure, bool) {
	f, ok := wire.ReadFailure(m.Headers.list)
	return Failure(f), ok
}
