package broker

import (
	"fmt"
	"time"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/engine"
	"github.com/ferry/ferry/broker/internal/send"
	"github.com/ferry/ferry/broker/internal/verdict"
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

// Permanent marks a handler's error as one that retrying cannot help, so the
// message is dead-lettered at once.
//
// Like the other verdicts it returns nil, which is success, for a nil error. In
// a chain of wrapped errors the outermost verdict wins. Among joined errors,
// retry beats permanent, and permanent beats discard.
func Permanent(err error) error { return verdict.Wrap(err, verdict.Verdict{Kind: verdict.Permanent}) }

// RetryAfter spends an attempt, and retries after d instead of the policy's backoff.
func RetryAfter(err error, d time.Duration) error {
	return verdict.Wrap(err, verdict.Verdict{Kind: verdict.RetryAfter, Delay: d})
}

// Defer says that the failure is not this message's fault, as when a database
// is down. It retries after d, at least 10ms, and spends no attempt.
func Defer(err error, d time.Duration) error {
	return verdict.Wrap(err, verdict.Verdict{Kind: verdict.Defer, Delay: d})
}

// Discard logs the error and acknowledges the message.
func Discard(err error) error { return verdict.Wrap(err, verdict.Verdict{Kind: verdict.Discard}) }

// IsPermanent reports whether an error's verdict is Permanent. Publish gives that
// verdict to a message that the broker can never take.
func IsPermanent(err error) bool { return err != nil && verdict.Of(err, nil).Kind == verdict.Permanent }

// IsDiscard reports whether an error's verdict is Discard.
func IsDiscard(err error) bool { return err != nil && verdict.Of(err, nil).Kind == verdict.Discard }
