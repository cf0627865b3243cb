// Package sqslambda runs a Ferry subscription as an AWS Lambda function with an
// SQS trigger. The handler, middleware, order per key, retries and dead letters
// are the bus's own; only the messages come from an event instead of a poll.
//
// The event source mapping must have ReportBatchItemFailures on. Without it
// Lambda ignores the response and deletes the messages that failed.
package sqslambda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/aws/aws-lambda-go/events"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/sqs"
)

const (
	// replyTime is kept at the end of an invocation for sending the response.
	replyTime = 100 * time.Millisecond
	// longestInvocation stands in for the deadline of a context that has none.
	longestInvocation = 15 * time.Minute
)

// Function is one subscription, fed by Lambda. Pass its Handle to lambda.Start.
type Function struct {
	bus       *broker.Bus
	queue     *awssqs.Client
	log       *slog.Logger
	drain     time.Duration
	unordered bool

	turn    chan struct{} // held by the invocation that is running
	current atomic.Pointer[batch]
}

// New checks or provisions the subscription's queue as Bus.Subscribe does. Call
// it once, outside the invocation. The driver is closed with the function.
//
// Work stops cfg.DrainTimeout before each invocation's deadline, so here that
// defaults to one second.
func New(ctx context.Context, d *sqs.Driver, cfg broker.Config, s broker.Subscription, h broker.Handler) (*Function, error) {
	if d == nil {
		return nil, errors.New("sqslambda: New needs a driver from sqs.New")
	}
	if s.AtMostOnce {
		return nil, driver.Errorf(broker.ErrUnsupported, "sqslambda: Lambda deletes a message only after its handler: unset AtMostOnce")
	}
	cfg.DrainTimeout = cmp.Or(cfg.DrainTimeout, time.Second)
	f := &Function{
		queue: d.SQS(), log: cmp.Or(cfg.Logger, slog.Default()), drain: cfg.DrainTimeout, unordered: s.Unordered, turn: make(chan struct{}, 1),
	}
	var err error
	if f.bus, err = broker.New(eventDriver{d, f}, cfg); err != nil {
		return nil, err
	}
	s.Middleware = append(slices.Clip(s.Middleware), broker.Middleware{Observe: f.observe})
	if _, err := f.bus.Subscribe(ctx, s, h); err != nil {
		return nil, errors.Join(err, f.bus.Close())
	}
	return f, nil
}

// Handle runs the event's messages, and lists those that did not finish. A retry
// runs within the invocation if its backoff ends in time; otherwise the message
// is listed, and SQS offers it again after the queue's visibility timeout with
// its attempts reset. On a FIFO queue its successors are listed with it.
//
// Overlapping calls run one at a time. Nothing runs between them.
func (f *Function) Handle(ctx context.Context, event events.SQSEvent) (events.SQSEventResponse, error) {
	deadline, ok := ctx.Deadline()
	if !ok {
		deadline = time.Now().Add(longestInvocation)
	}
	running, stop := context.WithDeadline(ctx, deadline.Add(-f.drain-replyTime))
	defer stop()
	if running.Err() != nil {
		return events.SQSEventResponse{}, fmt.Errorf("sqslambda: the invocation has no time left: make the function's timeout well over DrainTimeout (%v)", f.drain)
	}
	b, err := newBatch(running, event, stop)
	if err != nil {
		return events.SQSEventResponse{}, err
	}
	select {
	case f.turn <- struct{}{}:
		defer func() { <-f.turn }()
	case <-running.Done():
		return b.response(), nil
	}

	f.postpone(running, b)
	f.current.Store(b)
	defer f.current.Store(nil)
	b.stopIfIdle()
	if err := f.bus.Run(running); errors.Is(err, broker.ErrClosed) {
		return events.SQSEventResponse{}, err
	} else if err != nil {
		f.log.WarnContext(ctx, "sqslambda: the invocation ran out of time", "error", err)
	}
	return b.response(), nil
}

// postpone hides delayed FIFO messages until they are due, as the driver does
// when it polls. If that fails they return after the visibility timeout.
func (f *Function) postpone(ctx context.Context, b *batch) {
	urls := map[string]*string{} // by ARN
	hide := func(r *record) error {
		if urls[r.EventSourceARN] == nil {
			source, err := arn.Parse(r.EventSourceARN)
			if err != nil {
				return err
			}
			out, err := f.queue.GetQueueUrl(ctx, &awssqs.GetQueueUrlInput{QueueName: &source.Resource, QueueOwnerAWSAccountId: &source.AccountID})
			if err != nil {
				return err
			}
			urls[r.EventSourceARN] = out.QueueUrl
		}
		_, err := f.queue.ChangeMessageVisibility(ctx, &awssqs.ChangeMessageVisibilityInput{
			QueueUrl: urls[r.EventSourceARN], ReceiptHandle: &r.ReceiptHandle, VisibilityTimeout: int32(r.early/time.Second) + 1,
		})
		return err
	}
	for i := range b.records {
		if r := &b.records[i]; r.early > 0 {
			if err := hide(r); err != nil {
				f.log.WarnContext(ctx, "sqslambda: a delayed message will return after the visibility timeout instead", "id", r.MessageId, "error", err)
			}
		}
	}
}

// observe saves paying for a wait that would outlast the invocation.
func (f *Function) observe(_ context.Context, e broker.Event) {
	b := f.current.Load()
	switch {
	case b == nil:
	case e.Step == broker.Paused:
		b.stop()
	case (e.Step == broker.Retried || e.Step == broker.Deferred) && e.Delay > time.Until(b.deadline):
		b.giveUp(e.Delivery.Position.Ref, !f.unordered)
	}
}

// Publish publishes on the function's bus, through its middleware.
func (f *Function) Publish(ctx context.Context, topic string, msgs ...*broker.Message) error {
	return f.bus.Publish(ctx, topic, msgs...)
}

// Close closes the bus and the driver.
func (f *Function) Close() error { return f.bus.Close() }
