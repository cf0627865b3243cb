package nats

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"
)

func (*group) NoteSize() int { return 2048 }

func (g *group) ReadNote(ctx context.Context) (string, error) {
	return g.withNote(ctx, func(ctx context.Context, bucket jetstream.KeyValue, key string) (string, error) {
		stored, err := bucket.Get(ctx, key)
		if errors.Is(err, jetstream.ErrKeyNotFound) {
			return "", nil
		} else if err != nil {
			return "", err
		}
		return string(stored.Value()), nil
	})
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	_, err := g.withNote(ctx, func(ctx context.Context, bucket jetstream.KeyValue, key string) (string, error) {
		_, err := bucket.PutString(ctx, key, text)
		return "", err
	})
	return err
}

// withNote reaches the group's note, which lies beside its leases.
func (g *group) withNote(ctx context.Context, use func(context.Context, jetstream.KeyValue, string) (string, error)) (string, error) {
	g.mu.Lock()
	bucket := g.notes
	g.mu.Unlock()
	var err error
	if bucket == nil {
		if bucket, err = g.driver.leaseBucket(ctx, g.spec.Create); err != nil {
			return "", err
		}
	}
	key := digest(g.spec.Topic+" "+g.mainName()) + "-note"
	text, err := ask(ctx, g.driver.conn, leaseBucket+"."+key, func(ctx context.Context) (string, error) { return use(ctx, bucket, key) })
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.notes = bucket; err != nil {
		g.notes = nil // It may have been deleted.
		return "", explain("keep a note in the bucket "+leaseBucket, err)
	}
	return text, nil
}
