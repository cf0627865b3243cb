package middleware

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// NewMemoryStore returns an IdempotencyStore for one process. It remembers at
// most capacity successes, 100,000 if that is not positive, at about 250 bytes
// each. Beyond that it forgets the oldest before its TTL.
func NewMemoryStore(capacity int) IdempotencyStore {
	if capacity <= 0 {
		capacity = 100_000
	}
	return &memoryStore{capacity: capacity, claims: map[string]claim{}, done: map[string]*list.Element{}}
}

type memoryStore struct {
	capacity int

	mu     sync.Mutex
	claims map[string]claim // one for each running handler
	done   map[string]*list.Element
	byAge  list.List // of success, oldest first
}

type claim struct {
	token string
	until time.Time
}

type success struct {
	key   string
	until time.Time
}

func successOf(e *list.Element) success {
	s, _ := e.Value.(success)
	return s
}

func (s *memoryStore) Acquire(_ context.Context, key, token string, lease time.Duration) (KeyState, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if e := s.done[key]; e != nil && now.Before(successOf(e).until) {
		return KeyDone, nil
	}
	if c := s.claims[key]; c.token != token && now.Before(c.until) {
		return KeyBusy, nil
	}
	s.claims[key] = claim{token, now.Add(lease)}
	return KeyAcquired, nil
}

func (s *memoryStore) Complete(_ context.Context, key, _ string, ttl time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	delete(s.claims, key)
	if e := s.done[key]; e != nil {
		s.byAge.Remove(e)
	}
	s.done[key] = s.byAge.PushBack(success{key, now.Add(ttl)})
	for e := s.byAge.Front(); e != nil && (len(s.done) > s.capacity || !now.Before(successOf(e).until)); e = s.byAge.Front() {
		delete(s.done, successOf(e).key)
		s.byAge.Remove(e)
	}
	return nil
}

func (s *memoryStore) Release(_ context.Context, key, token string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims[key].token == token {
		delete(s.claims, key)
	}
	return nil
}
