// Package wake tells a goroutine that there is something to look at.
package wake

// Up leaves a wake-up in a channel of capacity one, unless one is there. It never waits.
func Up(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
