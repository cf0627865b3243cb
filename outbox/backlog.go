package outbox

import (
	"context"
	"iter"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/outbox/internal/core"
)

// parkedPage is how many parked rows are in memory at once.
const parkedPage = 64

// ErrNotParked means that a row does not exist, or is no longer parked.
var ErrNotParked = core.ErrNotParked

// Backlog describes the rows that have not been sent.
type Backlog struct {
	// Pending rows are due, Scheduled ones wait for their DeliverAt, Parked ones
	// for Redrive or Discard, and Held ones for a row of their key that failed.
	Pending, Scheduled, Parked, Held int64
	// OldestAge is how long the oldest row has been due, parked or not. Alert on it.
	OldestAge time.Duration
}

// Backlog counts the whole table, so call it every few seconds at most.
func (o *Outbox) Backlog(ctx context.Context) (Backlog, error) {
	b, err := o.core().Backlog(ctx)
	return Backlog(b), err
}

// ParkedRow is a row that the relay has given up on. Later rows of its key wait behind it.
type ParkedRow struct {
	// Seq identifies the row to Redrive and Discard.
	Seq   int64
	Topic string
	// Message has only its ID, Key, Type and Body if the stored envelope cannot be read.
	Message  *broker.Message
	Attempts int
	// Error is the last attempt's, cut to 1 KiB.
	Error string
}

// Parked yields the parked rows, oldest first, or ends with an error. The loop may call Redrive and Discard.
func (o *Outbox) Parked(ctx context.Context) iter.Seq2[ParkedRow, error] {
	return func(yield func(ParkedRow, error) bool) {
		for after := int64(0); ; {
			page, err := o.core().Parked(ctx, after, parkedPage)
			if err != nil {
				yield(ParkedRow{}, err)
				return
			}
			for _, p := range page {
				if after = p.Seq; !yield(ParkedRow(p), nil) {
					return
				}
			}
			if len(page) < parkedPage {
				return
			}
		}
	}
}

// Redrive gives a parked row fresh attempts. Once it is confirmed, the rest of its key follows in order.
func (o *Outbox) Redrive(ctx context.Context, seq int64) error { return o.core().Redrive(ctx, seq) }

// Discard deletes a parked row for good, and lets the rest of its key go.
func (o *Outbox) Discard(ctx context.Context, seq int64) error { return o.core().Discard(ctx, seq) }
