package rabbit

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
)

// noteQueue creates the queue whose one message is the group's note.
func (g *group) noteQueue(s *session) {
	queue := g.scope.note()
	s.quorumQueue(queue, amqp.Table{amqp.QueueMaxLenArg: int64(1), amqp.QueueOverflowArg: amqp.QueueOverflowDropHead})
	s.bindQueue(queue, g.scope.side(), binding{key: queue})
}

func (*group) NoteSize() int { return 2048 }

// ReadNote takes the note and puts it back. Another reader meanwhile finds none,
// and may drop its marks, as a writer that crosses another does.
func (g *group) ReadNote(ctx context.Context) (string, error) {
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
	return nil
}
