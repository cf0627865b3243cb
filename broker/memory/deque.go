package memory

// A deque is a ring of entries that grows as needed.
type deque struct {
	ring       []*entry
	first, len int
}

func (q *deque) at(i int) *entry { return q.ring[(q.first+i)%len(q.ring)] }

func (q *deque) reserve() {
	if q.len == len(q.ring) {
		ring := make([]*entry, max(2*q.len, 16))
		for i := range q.len {
			ring[i] = q.at(i)
		}
		q.ring, q.first = ring, 0
	}
}

func (q *deque) pushBack(e *entry) {
	q.reserve()
	q.ring[(q.first+q.len)%len(q.ring)] = e
	q.len++
}

func (q *deque) pushFront(e *entry) {
	q.reserve()
	q.first = (q.first + len(q.ring) - 1) % len(q.ring)
	q.ring[q.first] = e
	q.len++
}

func (q *deque) popFront() *entry {
	e := q.ring[q.first]
	q.ring[q.first] = nil
	q.first = (q.first + 1) % len(q.ring)
	q.len--
	return e
}
