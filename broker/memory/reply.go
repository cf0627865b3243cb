package memory

import (
	"context"

	"github.com/ferry/ferry/broker/driver"
)

var _ driver.Replier = (*Driver)(nil)

type mailboxID struct{ topic, address string }

// Replies implements driver.Replier.
func (d *Driver) Replies(_ context.Context, spec driver.TopicSpec) (driver.Sender, error) {
	return replySender{d.store.sender(nil, nil), d.store, spec.Name}, nil
}

// Listen implements driver.Replier.
func (d *Driver) Listen(ctx context.Context, m driver.Mailbox) error {
	id := mailboxID{m.Topic.Name, m.Address}
	d.store.mailboxes.Store(id, m.Deliver)
	defer d.store.mailboxes.Delete(id)
	m.Ready()
	<-ctx.Done()
	return ctx.Err()
}

// A replySender has a topic's limits, and stores nothing.
type replySender struct {
	driver.Sender
	store *store
	topic string
}

func (s replySender) Send(_ context.Context, records []driver.Record) []error {
	for _, r := range records {
		found, _ := s.store.mailboxes.Load(mailboxID{s.topic, r.Key})
		if deliver, ok := found.(func(driver.Delivery)); ok {
			deliver(driver.Delivery{Headers: r.Headers, Body: r.Body})
		}
	}
	return nil
}
