package redis

import (
	"context"
	"errors"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// A group's note is a field of a hash, since the driver needs those commands anyway.
const (
	noteField = "text"
	noteTTL   = 24 * time.Hour
)

func (*group) NoteSize() int { return 2048 }

func (g *group) noteKey() string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.topic.groupKey(g.group, "note")
}

func (g *group) ReadNote(ctx context.Context) (string, error) {
	key := g.noteKey()
	text, err := await(ctx, &g.d.link, func(ctx context.Context) (string, error) { return g.d.client.HGet(ctx, key, noteField).Result() })
	if err != nil && !errors.Is(err, goredis.Nil) {
		return "", explain("read "+key, err)
	}
	return text, nil
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	key := g.noteKey()
	_, err := await(ctx, &g.d.link, func(ctx context.Context) ([]goredis.Cmder, error) {
		return g.d.client.Pipelined(ctx, func(p goredis.Pipeliner) error {
			p.HSet(ctx, key, noteField, text)
			p.PExpire(ctx, key, noteTTL)
			return nil
		})
	})
	if err != nil {
		return explain("write "+key, err)
	}
	return nil
}
