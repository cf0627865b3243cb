package sqs

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/ferry/ferry/broker/driver"
)

// topic is an SNS topic.
type topic struct {
	arn     string
	maxSize int
}

func (t *topic) fifo() bool { return strings.HasSuffix(t.arn, fifoSuffix) }

func notFound(err error) bool { return errors.Is(err, driver.ErrNotFound) }

// resolve finds or creates what a Ferry topic is: either an SNS topic or a
// queue. A dead-letter topic is made a queue, since SNS keeps nothing.
func (d *Driver) resolve(ctx context.Context, spec driver.TopicSpec) (*topic, *queue, error) {
	if ref, ok := d.cfg.Topics[spec.Name]; ok {
		if parsed, err := arn.Parse(ref); err == nil && parsed.Service == "sns" {
			t, err := d.findTopic(ctx, ref)
			return t, nil, err
		}
		q, err := d.findQueue(ctx, ref)
		return nil, q, err
	}

	queueName := d.cfg.queueName(spec.Name)
	deadLetters := spec.DeadLetters || strings.HasSuffix(spec.Name, deadLetterSuffix)
	fanOut := !d.cfg.Bare && !strings.HasSuffix(spec.Name, deadLetterSuffix)
	var topicErr error
	if fanOut {
		var t *topic
		t, topicErr = d.findTopicNamed(ctx, d.cfg.topicName(spec.Name))
		if code(topicErr) == "InvalidAction" {
			return nil, nil, driver.Errorf(driver.ErrUnsupported,
				"this server has no SNS: add bare=true to the URL (Config.Bare) to make each topic one queue: %w", topicErr)
		}
		// A role may be denied a topic that was never meant to exist.
		if !notFound(topicErr) && !denied(topicErr) {
			return t, nil, topicErr
		}
	}
	q, err := d.findQueue(ctx, queueName)
	wanted := "queue " + queueName
	if fanOut && !deadLetters {
		wanted = "SNS topic " + d.cfg.topicName(spec.Name)
	}
	switch {
	case !notFound(err) && (!fanOut || deadLetters || !denied(err)):
		return nil, q, err
	case denied(topicErr) && !deadLetters:
		return nil, nil, topicErr
	case !spec.Create:
		return nil, nil, driver.Errorf(driver.ErrNotFound,
			"topic %q does not exist: create %s, set Provision, or attach to another by sqs.Config.Topics, bare or standard", spec.Name, wanted)
	case deadLetters:
		q, err = d.createQueue(ctx, queueName, maxRetention, nil)
	case fanOut:
		t, err := d.createTopic(ctx, d.cfg.topicName(spec.Name))
		return t, nil, err
	default:
		q, err = d.createQueue(ctx, queueName, d.cfg.Retention, nil)
	}
	return nil, q, err
}

func (d *Driver) findTopic(ctx context.Context, topicARN string) (*topic, error) {
	if d.sns == nil {
		return nil, fmt.Errorf("topic %s needs an SNS client: set Config.SNS", topicARN)
	}
	out, err := d.sns.GetTopicAttributes(ctx, &sns.GetTopicAttributesInput{TopicArn: &topicARN})
	if err != nil {
		return nil, setupError("looking up SNS topic "+topicARN, err)
	}
	return &topic{arn: topicARN, maxSize: sizeLimit(out.Attributes)}, nil
}

// findTopicNamed builds the ARN, since listing topics needs a right to all of them.
func (d *Driver) findTopicNamed(ctx context.Context, name string) (*topic, error) {
	prefix := d.arnPrefix.Load()
	if prefix == nil {
		partition, account, err := d.owner(ctx)
		if err != nil {
			return nil, err
		}
		prefix = aws.String("arn:" + partition + ":sns:" + d.sns.Options().Region + ":" + account + ":")
		d.arnPrefix.Store(prefix)
	}
	return d.findTopic(ctx, *prefix+name)
}

func (d *Driver) owner(ctx context.Context) (partition, account string, err error) {
	o := d.sns.Options()
	if d.cfg.Account != "" {
		endpoint, err := sns.NewDefaultEndpointResolver().ResolveEndpoint(o.Region, sns.EndpointResolverOptions{})
		return endpoint.PartitionID, d.cfg.Account, err
	}
	out, err := d.sts.GetCallerIdentity(ctx, &sts.GetCallerIdentityInput{})
	if err != nil {
		return "", "", setupError("asking STS for the account ID (set account to skip this, or bare=true for a server without SNS)", err)
	}
	caller, err := arn.Parse(aws.ToString(out.Arn))
	if err != nil {
		return "", "", fmt.Errorf("reading the caller's identity from STS (set account to skip this): %w", err)
	}
	return caller.Partition, caller.AccountID, nil
}

func (d *Driver) createTopic(ctx context.Context, name string) (*topic, error) {
	in := &sns.CreateTopicInput{Name: &name}
	if strings.HasSuffix(name, fifoSuffix) {
		in.Attributes = map[string]string{"FifoTopic": "true", "FifoThroughputScope": "MessageGroup"}
	}
	out, err := d.sns.CreateTopic(ctx, in)
	if err != nil {
		return nil, setupError("creating SNS topic "+name, err)
	}
	return &topic{arn: aws.ToString(out.TopicArn), maxSize: defaultMaxSize}, nil
}

// keepDeadLetters sees to it that an SNS topic used for dead letters has a
// queue behind it. Redrive reads the one named after the topic.
func (d *Driver) keepDeadLetters(ctx context.Context, t *topic, spec driver.TopicSpec) error {
	if _, foreign := d.cfg.Topics[spec.Name]; spec.Create && !foreign {
		name := d.cfg.queueName(spec.Name)
		q, err := d.findOrCreateQueue(ctx, name, maxRetention, fedBy(t, name))
		if err != nil {
			return err
		}
		return d.subscribe(ctx, t, q, filter{}, true)
	}
	found, err := d.findSubscription(ctx, t, "")
	if err == nil && found == "" {
		return driver.Errorf(driver.ErrNotFound, "dead-letter topic %q would drop what it is sent: subscribe a queue to %s", spec.Name, t.arn)
	}
	return err
}
