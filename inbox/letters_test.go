package inbox_test

import (
	"context"
	"crypto/rand"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/middleware"
)

func TestEachFailureIsALetterOfItsOwn(t *testing.T) {
	each(t, []flavour{onSQLite}, inbox.Config{NoParking: true}, func(t *testing.T, w *world) {
		url, letters := "mem://"+rand.Text(), make(chan *broker.Message, 10)
		shared := []broker.Middleware{middleware.DeadLetter(middleware.DeadLetterPolicy{Topic: "failed"})}
		fail := func(context.Context, *broker.Message) error { return errNo }
		for _, group := range []string{"billing", "shipping"} {
			w.join(options{url: url, outer: shared, sub: broker.Subscription{Group: group}}, fail)
		}
		ledger := w.join(options{url: url}, w.book)
		reader := w.join(options{url: url, sub: broker.Subscription{Topic: "failed"}}, func(ctx context.Context, m *broker.Message) error {
			f, _ := broker.FailureOf(m)
			letters <- m
			return w.book(ctx, &broker.Message{Body: []byte(f.Group + " " + m.ID)})
		})
		msgs := named("a-1", "a-1", "b-1")
		msgs[2].IdempotencyKey = "order 7"
		ledger.deliver(msgs...)
		reader.awaitFinished(6)
		want := []string{"a-1", "b-1", "billing a-1", "billing a-1", "billing b-1", "shipping a-1", "shipping a-1", "shipping b-1"}
		w.wantEntries(want...)

		// The same letter is a duplicate. So is one sent back by hand, to a group that had applied it.
		for range 6 {
			letter := <-letters
			reader.deliver(letter)
			w.join(options{}, w.book).deliver(letter)
		}
		w.wantEntries(want...)
	})
}
