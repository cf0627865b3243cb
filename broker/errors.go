package broker

import (
	"fmt"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/send"
)

// A message that was not confirmed has exactly one of these outcomes.
var (
	// ErrRejected means that the message was not stored, and never will be.
	ErrRejected = driver.ErrRejected
	// ErrUnknown means that the message may yet arrive. Publishing it again
	// keeps its ID, so that receivers can drop the duplicate.
	ErrUnknown = send.ErrUnknown
)

// The causes that callers may want to tell apart.
var (
	// ErrUnavailable means that the broker cannot be reached, or takes nothing just now.
	ErrUnavailable = driver.ErrUnavailable
	// ErrNotFound means that a topic or group does not exist.
	ErrNotFound = driver.ErrNotFound
	// ErrTooLarge means that a message exceeds a limit.
	ErrTooLarge = driver.ErrTooLarge
	// ErrUnsupported means that the broker cannot give what was asked.
	ErrUnsupported = driver.ErrUnsupported
	// ErrClosed means that the bus was closed.
	ErrClosed = send.ErrClosed
	// ErrDrainTimeout means that stopping took too long, so messages may be handled again.
	ErrDrainTimeout = engine.ErrDrainTimeout
)

// BatchError is the error of a Publish, even of one message. errors.Is looks at all of its entries.
type BatchError struct {
	// Errs is by index. Each is nil, or matches ErrRejected or ErrUnknown.
	Errs []error
}

func (e *BatchError) Error() string {
	failed := e.Unwrap()
	switch {
	case len(failed) == 0:
		return "ferry: publish: no message failed"
	case len(e.Errs) == 1:
		return "ferry: publish: " + failed[0].Error()
	}
	return fmt.Sprintf("ferry: publish: %d of %d messages were not confirmed; the first: %v", len(failed), len(e.Errs), failed[0])
}

// Unwrap returns the entries that are not nil.
func (e *BatchError) Unwrap() []error {
	var failed []error
	for _, err := range e.Errs {
		if err != nil {
			failed = append(failed, err)
		}
	}
	return failed
}
