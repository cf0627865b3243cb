package engine

import (
	"time"

	"github.com/ferry/ferry/broker/driver"
)

// An item is a delivery from its fetch until it is finished or released.
type item struct {
	driver.Delivery
	lane    *lane
	key     string // "" when it is in no key's queue
	size    int
	renewed time.Time // when its lease last began

	older, newer *item // in the lane, by fetch order
	successor    *item // in its key's queue
	nextReady    *item

	trouble *trouble // nil until something other than success happens
}

// trouble is the state that only failing and waiting messages need.
type trouble struct {
	attempts int
	first    time.Time
	timer    *time.Timer
	stuck    error // why its dead letter cannot be written
	paused   bool
	inPlace  bool // the broker would not take it, so it waits here
}

// itemList holds a lane's unfinished items in fetch order.
type itemList struct {
	oldest, newest *item
	count, bytes   int
}

func (l *itemList) add(it *item) {
	if it.older = l.newest; l.newest == nil {
		l.oldest = it
	} else {
		l.newest.newer = it
	}
	l.newest = it
	l.count++
	l.bytes += it.size
}

func (l *itemList) remove(it *item) {
	if it.older == nil {
		l.oldest = it.newer
	} else {
		it.older.newer = it.newer
	}
	if it.newer == nil {
		l.newest = it.older
	} else {
		it.newer.older = it.older
	}
	l.count--
	l.bytes -= it.size
}

// readyQueue holds the items that need only a worker, oldest first.
type readyQueue struct{ head, tail *item }

func (q *readyQueue) push(it *item) {
	if q.head == nil {
		q.head = it
	} else {
		q.tail.nextReady = it
	}
	q.tail = it
}

func (q *readyQueue) pop() *item {
	it := q.head
	if q.head, it.nextReady = it.nextReady, nil; q.head == nil {
		q.tail = nil
	}
	return it
}
