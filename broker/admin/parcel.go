package admin

import (
	"context"
	"fmt"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/wire"
)

// A parcel gathers a batch's records for one publish. Letters that go ahead of
// their place can be any number, so a batch may take several.
type parcel struct {
	*mover
	batch []stored
	gone  []bool // of the batch: confirmed, and so to be removed

	records []driver.Record
	bytes   int
	of      []int // the letter of each record, or -1 for one that goes ahead
	sent    []int // letters that went ahead, perhaps in this parcel
}

// send gives a batch's wanted letters back to the group. The context's end cuts no publish short.
func (m *mover) send(ctx context.Context, batch []stored) ([]bool, error) {
	p := &parcel{mover: m, batch: batch, gone: make([]bool, len(batch))}
	err := p.fill(ctx)
	if err == nil {
		err = p.post(ctx)
	}
	if err != nil && m.order != nil {
		m.order.doubt = true
	}
	return p.gone, err
}

func (p *parcel) fill(ctx context.Context) error {
	for i := range p.batch {
		l := &p.batch[i]
		if l.wanted = l.wanted && p.order.covers(l); !l.wanted {
			continue
		}
		earlier, own := p.order.before(l)
		if err := p.sendAhead(ctx, earlier); err != nil {
			return err
		}
		switch {
		case p.stopped != nil:
			l.unreached = true
		case p.order.reach(own):
			p.sent = append(p.sent, i)
		default:
			p.add(p.layout.ForRedrive(l.raw, &l.received, p.mark), i)
		}
	}
	return nil
}

// sendAhead adds late letters, and keeps to the rate and to a batch's size.
func (p *parcel) sendAhead(ctx context.Context, letters []lateLetter) error {
	for i := 0; i < len(letters) && p.stopped == nil; i++ {
		r, err := p.order.fetch(&letters[i])
		if err != nil {
			return err
		}
		if p.add(r, -1); len(p.records) < p.pacer.size(batchMessages) && p.bytes < batchBytes {
			continue
		}
		if err := p.post(ctx); err != nil {
			return err
		}
		p.progress.Done = p.result.Done
		p.run.report(p.progress)
		_, p.stopped = p.pacer.wait(ctx, batchMessages)
	}
	return nil
}

func (p *parcel) add(r driver.Record, letter int) {
	p.records, p.of = append(p.records, r), append(p.of, letter)
	p.bytes += wire.Size(r.Key, r.Headers, r.Body)
}

// post publishes the records, and empties the parcel.
func (p *parcel) post(ctx context.Context) (failure error) {
	errs := p.private.Publish(context.WithoutCancel(ctx), len(p.records), func(i int, r *driver.Record) error {
		*r = p.records[i]
		return p.private.Check(r, 0)
	})
	p.pacer.spent += len(p.records)
	for j, i := range p.of {
		if len(errs) > 0 && errs[j] != nil {
			if failure == nil {
				failure = p.stays(i, errs[j])
			}
			continue
		}
		if p.result.Done++; i >= 0 {
			p.gone[i] = true
		}
	}
	for _, i := range p.sent {
		p.gone[i] = failure == nil
	}
	p.records, p.bytes, p.of, p.sent = nil, 0, nil, nil
	return failure
}

func (p *parcel) stays(letter int, why error) error {
	if letter < 0 {
		return fmt.Errorf("a letter that was to go ahead of its place stays where it is: %w", why)
	}
	return fmt.Errorf("the letter %.200q stays where it is: %w", p.batch[letter].received.ID, why)
}
