package testkit

import (
	"context"
	"testing"

	"github.com/ferry/ferry/testkit/history"
)

// RunSeed runs one seed, and returns its failure rather than failing the test.
func RunSeed(t *testing.T, seed uint64, scenario func(context.Context, *Sim) error) ([]history.Event, error) {
	sim := runSeed(t, seed, scenario)
	return sim.events, sim.err
}

// Faults lists the note of every kind of fault.
func Faults() (notes []string) {
	for _, f := range append(handlingFaults[:len(handlingFaults):len(handlingFaults)], sendingFaults...) {
		notes = append(notes, string(f))
	}
	return notes
}
