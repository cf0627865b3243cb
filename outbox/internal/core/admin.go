package core

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/internal/sqlstore"
)

// ErrNotParked is outbox.ErrNotParked.
var ErrNotParked = errors.New("no such parked row")

// Backlog is outbox.Backlog, which documents it.
type Backlog struct {
	Pending, Scheduled, Parked, Held int64
	OldestAge                        time.Duration
}

// Backlog counts the rows.
func (o *Outbox) Backlog(ctx context.Context) (Backlog, error) {
	const query = `SELECT
		COUNT(*),
		COUNT(CASE WHEN state = 'scheduled' AND due_at > {now} THEN 1 END),
		COUNT(CASE WHEN state = 'parked' THEN 1 END),
		COUNT(CASE WHEN state = 'held' THEN 1 END),
		COALESCE({now} - MIN(due_at), 0)
		FROM {table}`
	var b Backlog
	var all, age int64
	if _, err := sqlstore.QueryRow(ctx, o.db, o.table.SQL(query), nil, &all, &b.Scheduled, &b.Parked, &b.Held, &age); err != nil {
		return Backlog{}, fmt.Errorf("ferry: outbox: counting the rows of %q: %w", o.table, err)
	}
	b.Pending, b.OldestAge = all-b.Scheduled-b.Parked-b.Held, time.Duration(max(age, 0))*time.Microsecond
	return b, nil
}

// Parked is outbox.ParkedRow, which documents it.
type Parked struct {
	Seq      int64
	Topic    string
	Message  *broker.Message
	Attempts int
	Error    string
}

// Parked lists up to limit parked rows after a seq.
func (o *Outbox) Parked(ctx context.Context, after int64, limit int) (list []Parked, err error) {
	query := "SELECT seq, topic, attempts, error, envelope, payload, id, r.key, type FROM {table} r WHERE state = 'parked' AND seq > ? ORDER BY seq LIMIT ?"
	err = o.db.Query(ctx, o.table.SQL(query), []any{after, limit}, func(r sqlstore.Row) error {
		var (
			p        Parked
			cause    sql.NullString
			envelope []byte
			plain    broker.Message
		)
		if err := r.Scan(&p.Seq, &p.Topic, &p.Attempts, &cause, &envelope, &plain.Body, &plain.ID, &plain.Key, &plain.Type); err != nil {
			return err
		}
		p.Error, p.Message = cause.String, &plain
		if m, err := sqlstore.Decode(envelope, plain.Body); err == nil {
			p.Message = m
		}
		list = append(list, p)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("ferry: outbox: listing the parked rows of %q: %w", o.table, err)
	}
	return list, nil
}

// Redrive makes a parked row ready. It blocks its key until it is confirmed.
func (o *Outbox) Redrive(ctx context.Context, seq int64) error {
	n, err := o.db.Exec(ctx, o.table.SQL("UPDATE "+o.using("PRIMARY")+" SET "+requeue+", attempts = 0 WHERE state = 'parked' AND seq = ?"), seq)
	return o.unparked("redriving", seq, n > 0, err)
}

// Discard deletes a parked row, and releases its key.
func (o *Outbox) Discard(ctx context.Context, seq int64) error {
	n, err := o.remove(ctx, fmt.Sprintf("state = 'parked' AND seq = %d", seq))
	return o.unparked("discarding", seq, n > 0, err)
}

func (o *Outbox) unparked(doing string, seq int64, found bool, err error) error {
	if err == nil && !found {
		err = ErrNotParked
	}
	if err != nil {
		return fmt.Errorf("ferry: outbox: %s row %d of %q: %w", doing, seq, o.table, err)
	}
	o.bell.ring(allShards)
	return nil
}
