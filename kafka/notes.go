package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// noteSuffix names the consumer group that keeps a group's note, as the metadata
// of a commit. It has no members, and its offset is -1, so it never seems to lag.
const noteSuffix = ".ferry1-note"

func (g *group) NoteSize() int { return min(g.d.cfg.CommitMetadataBytes, 2048) }

func (g *group) ReadNote(ctx context.Context) (text string, err error) {
	err = settle(ctx, func() error {
		offsets, err := g.d.admin.FetchOffsets(ctx, g.id+noteSuffix)
		if errors.Is(err, kerr.GroupIDNotFound) {
			return nil
		}
		text = offsets[g.spec.Topic][0].Metadata
		return cmp.Or(err, offsets.Error())
	})
	return text, g.noteFailed(err)
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	t, _ := g.d.lastSeen(g.spec.Topic) // Group has seen it
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group = g.id + noteSuffix
	addCommit(req, t, 0, checkpoint{offset: -1, epoch: -1, metadata: text})
	return g.noteFailed(settle(ctx, func() error { return commit(ctx, g.d.client, req) }))
}

func (g *group) noteFailed(err error) error {
	if err == nil {
		return nil
	}
	return failed(fmt.Sprintf("keeping a note in consumer group %q", g.id+noteSuffix), err)
}
