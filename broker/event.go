package broker

import (
	"time"

	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/wire"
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
