package pulse

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitsThatBeginApartEndTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pulse
		time.Sleep(p.Until(time.Second))
		for _, late := range []time.Duration{0, 1, 300 * time.Millisecond, time.Second - 1} {
			time.Sleep(late)
			if got := p.Until(time.Second); got != time.Second-late {
				t.Fatalf("%v after an instant, the next is %v away", late, got)
			}
			time.Sleep(time.Second - late)
		}
	})
}
