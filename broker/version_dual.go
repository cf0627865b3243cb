package broker

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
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

// copies are the versions in which an event was published.
type copies struct {
	older, newer kind
	shared       bool // both are on the topic that is being read
}

var laterDualMark = regexp.MustCompile(`^v[0-9]+&`)

// copiesOf reads a message's mark. It refuses one of a later format, since to ignore that would be to act twice.
func copiesOf(ctx context.Context, m *Message) (copies, error) {
	text := m.Headers.Get(dualHeader)
	query, marked := strings.CutPrefix(text, "v1&")
	if !marked {
		if text != "" && laterDualMark.MatchString(text) {
			return copies{}, Permanent(fmt.Errorf("a later Ferry wrote the message's %s header: upgrade this consumer, and redrive it", dualHeader))
		}
		return copies{}, nil
	}
	mark, _ := url.ParseQuery(query) // a damaged mark skips nothing
	c := copies{older: kind{m.Type, mark.Get("old")}, newer: kind{m.Type, mark.Get("new")}}
	// A copy that was dead-lettered or forwarded to another topic has left its twin behind.
	c.shared = mark.Has("old") && mark.Has("new") && c.older != c.newer && mark.Get("topic") == DeliveryFrom(ctx).Topic
	return c, nil
}

// skipOther returns a Discard for the copy that a handler should leave. One
// that declares neither version gets the older, to fail on or accept once.
func (c copies) skipOther(m *Message, declares func(kind) bool) error {
	skipped := c.newer
	if !declares(c.older) && declares(c.newer) {
		skipped = c.older
	}
	if m.Version == skipped.version {
		return Discard(verdict.ErrOtherCopy)
	}
	return nil
}

// receive is Decode for a handler, which must act on only one copy of an event.
func (t Topic[T]) receive(ctx context.Context, m *Message) (T, error) {
	pair, err := copiesOf(ctx, m)
	if pair.shared {
		err = pair.skipOther(m, t.declares)
	}
	if err != nil {
		var zero T
		return zero, err
	}
	return t.Decode(ctx, m)
}
