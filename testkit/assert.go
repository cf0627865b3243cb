package testkit

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/ferry/ferry/broker"
)

// AssertPublished waits until the bus is idle, and checks that a typed topic got exactly these values, in this order.
func AssertPublished[T any](b *Bus, topic broker.Topic[T], want ...T) {
	b.t.Helper()
	if got := Values(b, topic); !slices.EqualFunc(got, want, func(a, b T) bool { return reflect.DeepEqual(a, b) }) {
		b.t.Errorf("testkit: the topic %s got\n\t%+v\nwant\n\t%+v", topic.Name, got, want)
	}
}

// AssertDeadLettered waits until the bus is idle, and checks that there is one
// dead letter for each cause, by errors.Is and in any order, and no other. With
// no causes it checks that nothing was dead-lettered.
func (b *Bus) AssertDeadLettered(causes ...error) {
	b.t.Helper()
	var problems strings.Builder
	letters := b.DeadLetters()
	for _, cause := range causes {
		if i := slices.IndexFunc(letters, func(e broker.Event) bool { return errors.Is(e.Err, cause) }); i >= 0 {
			letters = slices.Delete(letters, i, i+1)
		} else {
			fmt.Fprintf(&problems, "\n\tmissing: %v", cause)
		}
	}
	for _, e := range letters {
		d := e.Delivery
		fmt.Fprintf(&problems, "\n\tunexpected: %q on %s, group %s, after %d attempts: %v", d.Message.ID, d.Topic, d.Group, d.Attempt, e.Err)
	}
	if problems.Len() > 0 {
		b.t.Errorf("testkit: the dead letters differ:%s", problems.String())
	}
}
