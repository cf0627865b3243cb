// Package pulse lets periodic chores fall due together. Waking an idle process
// costs more than a chore does, and writes that are made together share a packet.
package pulse

import (
	"math/rand/v2"
	"sync"
	"time"
)

// Pulse is a series of instants for each period. Two Pulses are out of step, so
// that a fleet does not call its broker all at once. The zero value is ready.
type Pulse struct {
	once  sync.Once
	phase uint64
}

// Until returns the time to the next instant: more than zero and at most period,
// whatever happens to the clock.
func (p *Pulse) Until(period time.Duration) time.Duration {
	p.once.Do(func() { p.phase = rand.Uint64() >> 2 })
	return period - time.Duration((uint64(time.Now().UnixNano())+p.phase)%uint64(period))
}
