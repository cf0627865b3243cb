package sqs_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/sqs"
	"github.com/ferry/ferry/sqs/internal/awstest"
)

const (
	receive          = "ReceiveMessage"
	deleteBatch      = "DeleteMessageBatch"
	changeVisibility = "ChangeMessageVisibilityBatch"
)

func ofOneKey(bodies ...string) []driver.Record {
	var records []driver.Record
	for _, body := range bodies {
		records = append(records, driver.Record{Key: "k", Body: []byte(body)})
	}
	return records
}

func TestStoppingReleasesWhatAnOpenPollReceives(t *testing.T) {
	t.Parallel()
	r := newRig(t, sqs.Config{Bare: true, Lease: time.Hour, Wait: 12 * time.Second})
	first := r.lane(r.spec())
	fetching, stop := context.WithCancel(r.ctx)
	stopped := make(chan error)
	go func() {
		_, err := first.Fetch(fetching, make([]driver.Delivery, 10), 1<<20)
		stopped <- err
	}()
	r.eventually("the poll is open", func() bool { return len(r.Calls(receive)) > 0 })
	stop()
	if err := <-stopped; !errors.Is(err, context.Canceled) {
		t.Fatalf("Fetch returned %v", err)
	}
	r.send(ofOneKey("1", "2", "3")...)
	check(t, first.close(nil))
	if len(r.Calls(changeVisibility)) == 0 {
		t.Fatal("the open poll released nothing")
	}
	if got := bodies(r.lane(r.spec()).take(3)); !slices.Equal(got, []string{"1", "2", "3"}) {
		t.Errorf("the next member got %v", got)
	}
}

func TestPollFitsInTheDrain(t *testing.T) {
	t.Parallel()
	for drain, want := range map[time.Duration]int{time.Minute: 20, 25 * time.Second: 12, time.Second: 0} {
		r := newRig(t, sqs.Config{Bare: true, Wait: 20 * time.Second})
		spec := r.spec()
		spec.Drain = drain
		r.send(numbered(1)...)
		r.lane(spec).take(1)
		if c := r.Calls(receive)[0]; c.WaitTimeSeconds != want || c.VisibilityTimeout != 30+want {
			t.Errorf("with a drain of %v, the poll waits %d s and hides for %d s; want %d and %d", drain, c.WaitTimeSeconds, c.VisibilityTimeout, want, 30+want)
		}
	}
}

func TestFailedEntriesOfDeletesAndVisibilityChangesAreRetriedAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, sqs.Config{Bare: true, Lease: time.Hour})
	l := r.lane(r.spec())
	r.send(numbered(30)...)
	got := l.take(30)

	failOnce := func(action string, entries int, do func() error) {
		t.Helper()
		var failed atomic.Bool
		before := len(r.entries(action))
		r.SetFault(func(c *awstest.Call, next forward) *awstest.Reply {
			return c.FailEntries(next, "InternalError", false, func(e awstest.Entry) bool { return e.ID == "4" && !failed.Swap(true) })
		})
		check(t, do())
		if sent := len(r.entries(action)) - before; sent != entries+1 {
			t.Fatalf("%s sent %d entries, want %d and one repeat", action, sent, entries)
		}
	}
	failOnce(changeVisibility, 30, func() error { return l.Extend(r.ctx, receipts(got)) })
	failOnce(deleteBatch, 23, func() error { return l.Ack(r.ctx, receipts(got[:23])) })
	check(t, l.Extend(r.ctx, receipts(got[:23]))) // just acknowledged
	failOnce(changeVisibility, 7, func() error { return l.close(got[23:]) })
	r.wantBacklog(7)
	r.lane(r.spec()).take(7)
}

func TestRefusedReceiptLosesTheLane(t *testing.T) {
	t.Parallel()
	for _, action := range []string{deleteBatch, changeVisibility} {
		r := newRig(t, sqs.Config{Bare: true})
		l := r.lane(r.spec())
		r.send(numbered(2)...)
		got := l.take(2)
		r.SetFault(func(c *awstest.Call, next forward) *awstest.Reply {
			return c.FailEntries(next, "ReceiptHandleIsInvalid", true, func(e awstest.Entry) bool { return e.ID == "0" })
		})
		settle := l.Extend
		if action == deleteBatch {
			settle = l.Ack
		}
		wantError(t, settle(r.ctx, receipts(got)), "ReceiptHandleIsInvalid")
		wantError(t, l.Tenure().Err(), "ReceiptHandleIsInvalid")
		calls := len(r.Calls(""))
		check(t, l.close(got))
		if len(r.Calls("")) != calls {
			t.Error("a lost lane touched messages that may be another member's")
		}
		next, err := l.member.Accept(r.ctx)
		check(t, err)
		check(t, next.Close(r.ctx, nil))
	}
}

func TestLaneIsLostBeforeAnotherMemberGetsItsMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t, sqs.Config{Bare: true, Lease: 4 * time.Second})
	silent := r.lane(r.spec())
	r.send(numbered(1)...)
	first := silent.take(1)
	again := r.lane(r.spec()).take(1)
	wantError(t, silent.Tenure().Err(), "ran out")
	if first[0].Position != again[0].Position || again[0].Position.Ref == "" || again[0].Position.Stored.IsZero() {
		t.Errorf("the position went from %v to %v", first[0].Position, again[0].Position)
	}
	if err := silent.Ack(r.ctx, receipts(first)); err == nil || len(r.Calls(deleteBatch)) > 0 {
		t.Errorf("a late Ack returned %v after %d requests", err, len(r.Calls(deleteBatch)))
	}
}

func TestReceiveWhoseResponseIsLostIsRepeatedUnderItsID(t *testing.T) {
	t.Parallel()
	r := newRig(t, sqs.Config{Bare: true, Lease: time.Hour})
	l := r.lane(r.spec())
	r.send(ofOneKey("1", "2")...)
	var lose sync.Once
	var health error
	r.SetFault(func(c *awstest.Call, next forward) (reply *awstest.Reply) {
		health = l.member.Err()
		lose.Do(func() {
			next(c)
			reply = &awstest.Reply{Err: io.ErrUnexpectedEOF}
		})
		return reply
	})
	got := l.take(2)
	if !slices.Equal(bodies(got), []string{"1", "2"}) || !errors.Is(health, driver.ErrUnavailable) || l.member.Err() != nil {
		t.Fatalf("got %v; health was %v and is %v", bodies(got), health, l.member.Err())
	}
	r.send(numbered(1)...)
	l.take(1)
	if c := r.Calls(receive); c[0].AttemptID != c[1].AttemptID || c[1].AttemptID == c[2].AttemptID {
		t.Errorf("the attempt IDs were %s, %s and %s", c[0].AttemptID, c[1].AttemptID, c[2].AttemptID)
	}
}

func TestRejoiningRestoresADeletedQueue(t *testing.T) {
	bothModes(t, func(t *testing.T, r *rig, _ string) {
		g := r.group(r.spec())
		member, err := g.Join(r.ctx)
		check(t, err)
		accepted, err := member.Accept(r.ctx)
		check(t, err)
		l := &lane{Lane: accepted, r: r}
		r.send(numbered(1)...)
		check(t, l.Ack(r.ctx, receipts(l.take(1))))

		_, err = r.SQS().DeleteQueue(r.ctx, &awssqs.DeleteQueueInput{QueueUrl: &r.Calls(receive)[0].Target})
		check(t, err)
		if _, err := l.Fetch(r.ctx, make([]driver.Delivery, 1), 1); !errors.Is(err, driver.ErrNotFound) {
			t.Fatalf("Fetch returned %v", err)
		}
		check(t, l.close(nil))
		_, err = g.Join(r.ctx)
		check(t, err)
		r.send(numbered(1)...)
		if n, err := g.Backlog(r.ctx); n != 1 {
			t.Errorf("the restored queue holds %d (%v)", n, err)
		}
		if policy := r.attributes(r.Calls(receive)[0].Target)["Policy"]; !r.cfg.Bare && policy == "" {
			t.Error("the restored queue has no policy, so AWS would deliver nothing to it")
		}
	})
}
