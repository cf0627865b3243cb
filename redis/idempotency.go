package redis

import (
	"context"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ferry/ferry/middleware"
)

// A key's value is "done", or "held:" and the token. KEYS: the key. ARGV: the token, the time to live.
var (
	claimScript = goredis.NewScript(`#!lua
local state, mine = redis.call('GET', KEYS[1]), 'held:' .. ARGV[1]
if state and state ~= mine then return state == 'done' and 'done' or 'busy' end
redis.call('SET', KEYS[1], mine, 'PX', ARGV[2])
return 'claimed'`)

	// A success that went unrecorded would be repeated.
	completeScript = goredis.NewScript(evenWhenFull + `return redis.call('SET', KEYS[1], 'done', 'PX', ARGV[2])`)

	releaseScript = goredis.NewScript(evenWhenFull + `
return redis.call('GET', KEYS[1]) == 'held:' .. ARGV[1] and redis.call('DEL', KEYS[1]) or 0`)
)

// IdempotencyStore is a middleware.IdempotencyStore that processes can share,
// whichever broker they use. Its keys expire, so under any maxmemory-policy but
// noeviction a full server forgets them early.
type IdempotencyStore struct{ link link }

// NewIdempotencyStore keeps its keys under "ferry:v1:once:". It does not close the client.
func NewIdempotencyStore(client goredis.UniversalClient) *IdempotencyStore {
	return &IdempotencyStore{link{client: client}}
}

// Acquire implements middleware.IdempotencyStore.
func (s *IdempotencyStore) Acquire(ctx context.Context, key, token string, lease time.Duration) (middleware.KeyState, error) {
	switch state, err := s.run(ctx, "claim a key", claimScript, key, token, lease); {
	case err != nil:
		return 0, err
	case state == "claimed":
		return middleware.KeyAcquired, nil
	case state == "done":
		return middleware.KeyDone, nil
	}
	return middleware.KeyBusy, nil
}

// Complete implements middleware.IdempotencyStore.
func (s *IdempotencyStore) Complete(ctx context.Context, key, token string, ttl time.Duration) error {
	_, err := s.run(ctx, "complete a key", completeScript, key, token, ttl)
	return err
}

// Release implements middleware.IdempotencyStore.
func (s *IdempotencyStore) Release(ctx context.Context, key, token string) error {
	_, err := s.run(ctx, "release a key", releaseScript, key, token, 0)
	return err
}

func (s *IdempotencyStore) run(ctx context.Context, doing string, script *goredis.Script, key, token string, ttl time.Duration) (any, error) {
	reply, err := s.link.run(ctx, script, []string{keyPrefix + "once:" + key}, token, wholeMillis(ttl))
	if err != nil {
		return nil, explain(doing, err)
	}
	return reply, nil
}
