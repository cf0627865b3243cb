package saga

import (
	"context"
	"iter"

	"github.com/ferry/ferry/inbox/internal/core"
	"github.com/ferry/ferry/internal/sqlstore"
)

// Get returns a saga, or ErrNotFound.
func (s *Saga[S]) Get(ctx context.Context, id string) (Instance[S], error) {
	if !storable(id) {
		return Instance[S]{}, s.about(id, ErrNotFound)
	}
	r, err := s.store.one(ctx, s.reader(ctx), id, "")
	if err != nil {
		return Instance[S]{}, s.about(id, err)
	}
	state, err := decode[S](r.state)
	return instance(&r, state), s.about(id, err)
}

// List yields the sagas of a status, by ID. The loop may call any method. A state
// that cannot be decoded comes with its error, and any other error ends the list.
func (s *Saga[S]) List(ctx context.Context, status Status) iter.Seq2[Instance[S], error] {
	return func(yield func(Instance[S], error) bool) {
		for after := ""; ; {
			rows, err := s.store.rows(ctx, s.reader(ctx), "status = ? AND id > ? ORDER BY id LIMIT ?", string(status), after, pageSize)
			if err != nil {
				yield(Instance[S]{}, wrap(err))
				return
			}
			for _, r := range rows {
				state, err := decode[S](r.state)
				if after = r.id; !yield(instance(&r, state), s.about(r.id, err)) {
					return
				}
			}
			if len(rows) < pageSize {
				return
			}
		}
	}
}

// reader keeps a handler off the pool, where it could wait for its own connection.
func (s *Saga[S]) reader(ctx context.Context) sqlstore.Querier {
	if tx := core.Tx(ctx); tx != nil {
		return tx
	}
	return s.store.db
}
