package broker

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/ferry/ferry/broker/internal/send"
	"github.com/ferry/ferry/broker/internal/verdict"
)

// dualHeader marks both copies of an event that share a topic. docs/wire.md has its format.
const dualHeader = "dual-versions"

// PublishBoth publishes one event in an older and a newer version, while some
// consumers read only one and some only the other. The copies share their Time
// and the options. If the topics have one Name, the newer copy's ID gets a suffix,
// and a typed handler or a Mux acts on one copy and discards the other: it takes
// the older if it can read it, so that adding an upcaster never changes its choice.
//
// The copies are stored together or not at all only through an outbox or Transact.
// Otherwise a BatchError gives the older's outcome and then the newer's; to try
// again, set the same ID on both calls with WithID.
func PublishBoth[Old, New any](ctx context.Context, p Publisher, older Topic[Old], o Old, newer Topic[New], n New, opts ...PublishOption) error {
	shared := older.Name == newer.Name
	if shared && (older.Type != newer.Type || older.Version == newer.Version) {
		return send.Invalid(fmt.Errorf("copies that share the topic %.200q need one Type and two Versions: change them, or give one another Name", older.Name))
	}
	first, err := older.Encode(ctx, o)
	if err != nil {
		return err
	}
	second, err := newer.Encode(ctx, n)
	if err != nil {
		return err
	}
	for _, opt := range opts {
		opt(first)
		opt(second)
	}
	now := time.Now().UTC()
	if first.ID == "" {
		first.ID = newID(now)
	}
	if first.Time.IsZero() {
		first.Time = now
	}
	second.ID, second.Time = first.ID, first.Time
	if shared {
		// An inbox remembers the ID of the copy that it discards, so the other needs its own.
		second.ID += ".v" + second.Version
		mark := "v1&" + url.Values{"topic": {older.Name}, "old": {first.Version}, "new": {second.Version}}.Encode()
		first.Headers.Set(dualHeader, mark)
		second.Headers.Set(dualHeader, mark)
		return p.Publish(ctx, older.Name, first, second)
	}
	if err := p.Publish(ctx, older.Name, first); err != nil {
		return &BatchError{Errs: []error{soleOutcome(err), send.Rejected(errors.New("the older copy was not confirmed"))}}
	}
	if err := p.Publish(ctx, newer.Name, second); err != nil {
		return &BatchError{Errs: []error{nil, soleOutcome(err)}}
	}
	return nil
}

// soleOutcome turns the error of publishing one message into an entry of a BatchError.
func soleOutcome(err error) error {
	if batch, ok := errors.AsType[*BatchError](err); ok && len(batch.Errs) == 1 && batch.Errs[0] != nil {
		return batch.Errs[0]
	}
	if errors.Is(err, ErrRejected) || errors.Is(err, ErrUnknown) {
		return err
	}
	return send.Unknown(err)
}

// skipOtherCopy returns a Discard for the copy that a handler should leave. One
// that declares neither version gets the older, to fail on or accept once.
func skipOtherCopy(ctx context.Context, m *Message, declares func(kind) bool) error {
	query, marked := strings.CutPrefix(m.Headers.Get(dualHeader), "v1&")
	if !marked {
		return nil
	}
	mark, _ := url.ParseQuery(query) // a damaged mark skips nothing
	older, newer := mark.Get("old"), mark.Get("new")
	// A copy that was dead-lettered or forwarded to another topic has left its twin behind.
	if !mark.Has("old") || !mark.Has("new") || older == newer || mark.Get("topic") != DeliveryFrom(ctx).Topic {
		return nil
	}
	skipped := newer
	if !declares(kind{m.Type, older}) && declares(kind{m.Type, newer}) {
		skipped = older
	}
	if m.Version == skipped {
		return Discard(verdict.ErrOtherCopy)
	}
	return nil
}

// receive is Decode for a handler, which must act on only one copy of an event.
func (t Topic[T]) receive(ctx context.Context, m *Message) (T, error) {
	if err := skipOtherCopy(ctx, m, t.declares); err != nil {
		var zero T
		return zero, err
	}
	return t.Decode(ctx, m)
}
