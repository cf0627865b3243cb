package rabbit

import (
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"
)

// holdLetters gives a dead-letter topic the queue in which letters wait until
// they are redriven. An exchange alone would drop them.
func (s *session) holdLetters(topic string) {
	t, queue := s.d.cfg.topic(topic), plainName(topic)
	s.mark(topicScope(topic).letters())
	s.quorumQueue(queue, nil)
	s.bindQueue(queue, t.Exchange, everything)
}

// copyLetters gives a new group on a dead-letter topic the letters that came
// before it, and leaves them where they wait. It calls bind once it has caught
// up, and then copies those that arrived meanwhile, which the group may get twice.
func (s *session) copyLetters(topic string, to scope, bind func()) {
	ch, err := s.conn.Channel()
	if err != nil {
		s.fail(err)
		return
	}
	defer func() { _ = ch.Close() }() // puts the letters back, in order

	catchUp := func() {
		q, _ := s.inspect(plainName(topic))
		for left := q.Messages; left > 0 && s.err == nil; {
			batch := s.borrow(ch, q.Name, min(left, maxBatch))
			if len(batch) == 0 {
				return
			}
			for i := range batch {
				batch[i].exchange = to.in()
			}
			s.fail(errors.Join(s.d.publish(s.ctx, batch)...))
			left -= len(batch)
		}
	}
	catchUp()
	bind()
	catchUp()
}

// borrow reads up to n messages without acknowledging them. Unlike a consumer,
// basic.get has no cap on how many may be outstanding.
func (s *session) borrow(ch *amqp.Channel, queue string, n int) []outgoing {
	const maxBytes = 8 << 20
	var batch []outgoing
	for size := 0; len(batch) < n && size < maxBytes && s.ctx.Err() == nil; {
		m, ok, err := ch.Get(queue, false)
		if s.fail(err); !ok {
			break
		}
		delete(m.Headers, "x-delivery-count")
		size += len(m.Body)
		batch = append(batch, outgoing{key: m.RoutingKey, Publishing: amqp.Publishing{
			Headers: m.Headers, Body: m.Body, DeliveryMode: amqp.Persistent,
			ContentType: m.ContentType, ContentEncoding: m.ContentEncoding, MessageId: m.MessageId,
			CorrelationId: m.CorrelationId, ReplyTo: m.ReplyTo, Type: m.Type, AppId: m.AppId, Timestamp: m.Timestamp,
		}})
	}
	return batch
}
