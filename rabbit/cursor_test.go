package rabbit

import (
	"math/rand/v2"
	"testing"
)

func TestMergedCursorHasWhatEitherFinished(t *testing.T) {
	const offsets = 30
	random := rand.New(rand.NewPCG(1, 2))
	progress := func() (c cursor, finished [offsets]bool) {
		for offset := range random.Int64N(offsets) {
			if c.begin(offset); random.IntN(3) > 0 {
				c.finish([]int64{offset})
				finished[offset] = true
			}
		}
		c, err := parseCursor(c.bytes())
		if err != nil {
			t.Fatal(err)
		}
		return c, finished
	}
	for range 500 {
		a, inA := progress()
		b, inB := progress()
		merged := a.merge(b)
		floor := merged.floor()
		for offset := range int64(offsets) {
			finished := inA[offset] || inB[offset]
			if merged.begin(offset) == finished || offset < floor && !finished {
				t.Fatalf("%+v merged with %+v is wrong about offset %d", a, b, offset)
			}
		}
	}
}
