package sqs

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/ferry/ferry/broker/driver"
)

const (
	formatTag = "ferry-format" // marks a queue as made here, by this version of the mapping
	groupTag  = "ferry-group"  // names the one group of a topic that is a queue
)

// queue is an SQS queue as it was when looked up.
type queue struct {
	url        string
	attributes map[string]string
}

func (q *queue) name() string { return path.Base(q.url) }
func (q *queue) arn() string  { return q.attributes["QueueArn"] }
func (q *queue) fifo() bool   { return strings.HasSuffix(q.url, fifoSuffix) }

// sizeLimit reads a queue's or topic's limit.
func sizeLimit(attributes map[string]string) int {
	if n, err := strconv.Atoi(attributes["MaximumMessageSize"]); err == nil && n > 0 {
		return min(n, maxSize)
	}
	return defaultMaxSize
}

// findQueue looks up a queue by URL, ARN or name.
func (d *Driver) findQueue(ctx context.Context, ref string) (*queue, error) {
	q := &queue{url: ref}
	fail := func(err error) (*queue, error) {
		if missing(err) {
			return nil, driver.Errorf(driver.ErrNotFound, "queue %s does not exist, or is hidden from these credentials", ref)
		}
		return nil, setupError("looking up queue "+ref, err)
	}
	if !strings.Contains(ref, "://") {
		in := &sqs.GetQueueUrlInput{QueueName: &ref}
		if parsed, err := arn.Parse(ref); err == nil {
			in.QueueName, in.QueueOwnerAWSAccountId = &parsed.Resource, &parsed.AccountID
		}
		out, err := d.sqs.GetQueueUrl(ctx, in)
		if err != nil {
			return fail(err)
		}
		q.url = aws.ToString(out.QueueUrl)
	}
	out, err := d.sqs.GetQueueAttributes(ctx, &sqs.GetQueueAttributesInput{
		QueueUrl: &q.url, AttributeNames: []types.QueueAttributeName{types.QueueAttributeNameAll},
	})
	if err != nil {
		return fail(err)
	}
	q.attributes = out.Attributes
	return q, nil
}

func (d *Driver) createQueue(ctx context.Context, name string, retention time.Duration) (*queue, error) {
	attributes := map[string]string{
		"MessageRetentionPeriod": strconv.Itoa(int(seconds(retention))),
		"VisibilityTimeout":      strconv.Itoa(int(seconds(d.cfg.Lease))),
	}
	if strings.HasSuffix(name, fifoSuffix) {
		attributes["FifoQueue"] = "true"
		// High-throughput mode; otherwise the queue stops at 300 calls a second.
		attributes["DeduplicationScope"], attributes["FifoThroughputLimit"] = "messageGroup", "perMessageGroupId"
	}
	_, err := d.sqs.CreateQueue(ctx, &sqs.CreateQueueInput{QueueName: &name, Attributes: attributes, Tags: map[string]string{formatTag: "1"}})
	if c := code(err); err != nil && c != "QueueAlreadyExists" && c != "QueueNameExists" {
		return nil, setupError("creating queue "+name, err)
	}
	// SQS may not know a new queue for a second or so.
	for failures := 0; ; failures++ {
		q, err := d.findQueue(ctx, name)
		if !notFound(err) || failures == 6 || !pause(ctx, failures) {
			return q, err
		}
	}
}

func (d *Driver) findOrCreateQueue(ctx context.Context, name string, retention time.Duration) (*queue, error) {
	q, err := d.findQueue(ctx, name)
	if notFound(err) {
		return d.createQueue(ctx, name, retention)
	}
	return q, err
}

func (d *Driver) setAttribute(ctx context.Context, q *queue, name string, value map[string]any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("encoding the %s of queue %s: %w", name, q.name(), err)
	}
	if _, err := d.sqs.SetQueueAttributes(ctx, &sqs.SetQueueAttributesInput{QueueUrl: &q.url, Attributes: map[string]string{name: string(text)}}); err != nil {
		return setupError("setting the "+name+" of queue "+q.name(), err)
	}
	return nil
}

// tags returns none to a role that may not list them.
func (d *Driver) tags(ctx context.Context, q *queue) (map[string]string, error) {
	out, err := d.sqs.ListQueueTags(ctx, &sqs.ListQueueTagsInput{QueueUrl: &q.url})
	if denied(err) {
		return map[string]string{}, nil
	}
	if err != nil {
		return nil, setupError("listing the tags of queue "+q.name(), err)
	}
	return out.Tags, nil
}

// allowTopic adds to the queue's policy, without which SNS accepts every
// message and delivers none.
func (d *Driver) allowTopic(ctx context.Context, q *queue, t *topic) error {
	current := q.attributes["Policy"]
	if strings.Contains(current, strconv.Quote(t.arn)) {
		return nil
	}
	policy := map[string]any{"Version": "2012-10-17"}
	if current != "" {
		if err := json.Unmarshal([]byte(current), &policy); err != nil {
			return fmt.Errorf("reading the policy of queue %s: %w", q.name(), err)
		}
	}
	statements, isList := policy["Statement"].([]any)
	if lone := policy["Statement"]; !isList && lone != nil {
		statements = []any{lone}
	}
	policy["Statement"] = append(statements, map[string]any{
		"Effect":    "Allow",
		"Principal": map[string]string{"Service": "sns.amazonaws.com"},
		"Action":    "sqs:SendMessage",
		"Resource":  q.arn(),
		"Condition": map[string]map[string]string{"ArnEquals": {"aws:SourceArn": t.arn}},
	})
	return d.setAttribute(ctx, q, "Policy", policy)
}

// addBackstop has SQS dead-letter what the engine cannot, such as a message
// that kills the process.
func (d *Driver) addBackstop(ctx context.Context, q *queue, spec driver.GroupSpec) error {
	if q.attributes["RedrivePolicy"] != "" {
		return nil
	}
	dead, err := d.findOrCreateQueue(ctx, d.cfg.queueName(spec.Topic+"."+spec.Name+deadLetterSuffix), maxRetention)
	if err != nil {
		return err
	}
	return d.setAttribute(ctx, q, "RedrivePolicy", map[string]any{"deadLetterTargetArn": dead.arn(), "maxReceiveCount": d.cfg.MaxReceives})
}

// maxReceives returns the count in the queue's redrive policy, or 0.
func (q *queue) maxReceives() int64 {
	var policy struct{ MaxReceiveCount json.Number }
	_ = json.Unmarshal([]byte(q.attributes["RedrivePolicy"]), &policy) // no policy, no count
	n, _ := policy.MaxReceiveCount.Int64()
	return n
}
