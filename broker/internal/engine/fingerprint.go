package engine

import (
	"crypto/sha256"
	"fmt"
)

// A fingerprint stands for a message. Notes store it, so what it covers is part of their format.
type fingerprint [5]byte

// identify gives a message's fingerprint, the same after it has waited in the broker.
// It quotes to ASCII, since what %q escapes varies with Go's version of Unicode.
func identify(m *Message) fingerprint {
	h := sha256.New()
	p := m.Position
	_, _ = fmt.Fprintf(h, "%+q%+q%+q%+q%d,%d", m.Source, m.ID, m.Redrive, p.Ref, p.Partition, p.Offset) // a hash never fails
	if m.ID == "" {
		h.Write(m.Body)
	}
	return fingerprint(h.Sum(nil))
}
