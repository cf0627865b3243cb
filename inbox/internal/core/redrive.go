package core

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/ferry/ferry/internal/sqlstore"
)

var errPassedOver = errors.New("its redrive ended without passing the inbox: check the subscription's Filter, " +
	"its dead-letter policy, and any middleware before the inbox that drops messages or hides errors")

// A replay is a parked message on its way through the subscription again.
type replay struct {
	*entry
	settled atomic.Bool // its row has been removed or held
	dropped atomic.Bool // the engine discarded it, or it has expired
}

type replayKey struct{ in *Inbox }

func (in *Inbox) replayOf(ctx context.Context) *replay {
	r, _ := ctx.Value(replayKey{in}).(*replay)
	return r
}

// drain replays a key's messages in order, until none is left or one is held.
// Any number of members may do so at once: each message leaves the queue in its
// handler's transaction, and until that commits it is the only one they can see first.
func (m *member) drain(ctx context.Context, key digest) error {
	s := m.in.store
	for more := true; more; {
		var head *entry
		err := bounded(ctx, func(ctx context.Context) (err error) {
			if head, err = s.after(ctx, s.db, key, 0); err != nil || (head != nil && !head.held) {
				return err
			}
			head = nil
			return s.inTx(ctx, func(tx sqlstore.Tx) (err error) {
				if more, err = s.settle(ctx, tx, key, nil); errors.Is(err, ErrNotParked) {
					return nil // another member has finished it
				}
				return err
			})
		})
		if err == nil && head != nil {
			err = m.replay(ctx, head)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *member) replay(ctx context.Context, e *entry) error {
	r, s, cause := &replay{entry: e}, m.in.store, e.damage
	if cause == nil {
		if err := m.Redrive(context.WithValue(ctx, replayKey{m.in}, r), e.message, e.failure.Position); err != nil || r.settled.Load() {
			return err
		}
		cause = errPassedOver
	}
	return bounded(ctx, func(ctx context.Context) error {
		if r.dropped.Load() {
			return s.inTx(ctx, func(tx sqlstore.Tx) error {
				_, err := s.remove(ctx, tx, e.id, e.key, false)
				return err
			})
		}
		m.Logger.Error("ferry: a message stays parked", "ref", e.id.ref(), "error", cause)
		e.failure.Error, e.failure.Stack = cause.Error(), ""
		return s.hold(ctx, e.id, &e.failure)
	})
}

func bounded(ctx context.Context, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return fn(ctx)
}

// redrive is an attempt at a parked message.
func (a *attempt) redrive(ctx context.Context, r *replay) error {
	s := a.in.store
	tx, err := s.db.Begin(ctx, s.isolation)
	if err != nil {
		return a.postpone(ctx, err)
	}
	switch owed, err := s.unpark(ctx, tx, r.entry, &a.id); {
	case err != nil:
		_ = rollback(tx)
		return a.postpone(ctx, err)
	case owed:
		if err := a.apply(ctx, tx); err != nil {
			return err
		}
	default:
		if err := tx.Commit(ctx); err != nil {
			return a.postpone(ctx, err)
		}
		_ = a.drop(ctx)
	}
	r.settled.Store(true)
	return nil
}

// unpark removes a parked message, and reports whether its effect is still owed.
func (s *store) unpark(ctx context.Context, tx sqlstore.Tx, e *entry, id *identity) (owed bool, err error) {
	if owed, err = s.remove(ctx, tx, e.id, e.key, false); !owed {
		return false, err
	}
	if id.event != e.id {
		// It was parked before a middleware could give it its true ID. Under that ID it
		// may have been applied earlier, or been delivered again and stored further back.
		if owed, err = s.remember(ctx, tx, id.event); err != nil {
			return false, err
		}
		storedTwice, err := s.remove(ctx, tx, id.event, e.key, true)
		if err != nil || (!owed && !storedTwice) {
			return false, err
		}
	}
	if id.effect != id.event {
		return s.remember(ctx, tx, id.effect)
	}
	return true, nil
}
