package rabbit

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/internal/backoff"
)

// noteQueue creates the queue whose one message is the group's note.
func (g *group) noteQueue(s *session) {
	queue := g.scope.note()
	s.quorumQueue(queue, amqp.Table{amqp.QueueMaxLenArg: int64(1), amqp.QueueOverflowArg: amqp.QueueOverflowDropHead})
	s.bindQueue(queue, g.scope.side(), binding{key: queue})
}

func (*group) NoteSize() int { return 2048 }

// ReadNote looks again at an empty queue, since another reader may be holding the
// note, and whoever took it for absent would write one without the others' marks.
// That delays a group's very first message by about 60 ms, and a purged note's by 2 s.
func (g *group) ReadNote(ctx context.Context) (string, error) {
	const fewestLooks = 6
	looks := fewestLooks
	if g.noted.Load() {
		looks = 48
	}
	// On a slow link all the looks would outlast the engine's wait, at every read.
	enough := time.Now().Add(3 * time.Second)
	for n := 1; ; n++ {
		text, err := g.borrowNote(ctx)
		if err != nil {
			return "", err
		}
		if text != "" || n == looks || n >= fewestLooks && time.Now().After(enough) {
			g.noted.Store(text != "")
			return text, nil
		}
		if !backoff.Sleep(ctx, backoff.Delay(n, 2*time.Millisecond, 50*time.Millisecond)) {
			return "", ctx.Err()
		}
	}
}

// borrowNote takes the note and puts it back.
func (g *group) borrowNote(ctx context.Context) (string, error) {
	const most = 16 // the queue exceeds its length only by what readers return
	var text atomic.Pointer[string]
	text.Store(new(""))
	err := g.d.topology(ctx, func(s *session) {
		s.try(func(ch *amqp.Channel) error {
			var last uint64
			for range most {
				m, found, err := ch.Get(g.scope.note(), false)
				if err != nil {
					return err
				}
				if found {
					last = m.DeliveryTag
					text.Store(new(string(m.Body)))
				}
				if !found || m.MessageCount == 0 {
					break
				}
			}
			if last == 0 {
				return nil
			}
			return ch.Nack(last, true, true)
		})
	})
	if err != nil {
		return "", fmt.Errorf("rabbit: reading the queue %q, which Provision creates: %w", g.scope.note(), err)
	}
	return *text.Load(), nil
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	err := errors.Join(g.d.publish(ctx, []outgoing{{
		exchange: g.scope.side(), key: g.scope.note(), Publishing: amqp.Publishing{DeliveryMode: amqp.Persistent, Body: []byte(text)},
	}})...)
	if err != nil {
		return fmt.Errorf("rabbit: writing to the queue %q: %w", g.scope.note(), err)
	}
	g.noted.Store(true)
	return nil
}
