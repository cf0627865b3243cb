package sqs

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/ferry/ferry/broker/driver"
)

// noteTag holds the group's note on its queue.
const noteTag = "ferry-note"

func (*group) NoteSize() int { return 256 }

// ReadNote refuses someone else's queue, whose tags may be managed elsewhere, unless it has the tag already.
func (g *group) ReadNote(ctx context.Context) (string, error) {
	q := g.queue.Load()
	out, err := g.d.sqs.ListQueueTags(ctx, &sqs.ListQueueTagsInput{QueueUrl: &q.url})
	if err != nil {
		return "", setupError("sqs: listing the tags of queue "+q.name(), err)
	}
	text, noted := out.Tags[noteTag]
	if !noted && out.Tags[formatTag] == "" {
		return "", driver.Errorf(driver.ErrUnsupported, "sqs: Ferry did not make queue %s: give it the tag %s, with any value, to let Ferry write there", q.name(), noteTag)
	}
	return text, nil
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	q := g.queue.Load()
	if _, err := g.d.sqs.TagQueue(ctx, &sqs.TagQueueInput{QueueUrl: &q.url, Tags: map[string]string{noteTag: text}}); err != nil {
		return setupError("sqs: tagging queue "+q.name(), err)
	}
	return nil
}
