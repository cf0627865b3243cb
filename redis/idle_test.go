package redis_test

import (
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

func TestEntryForWhichNoBellRangIsFoundAsTheLeasesAreRenewed(t *testing.T) {
	f := shared(t)
	d := f.open("shards=1&lease=4s")
	f.send(f.sender(d), "rung")
	l := f.join(d, f.spec("g")).lane("/0")
	ack(t, l, expect(t, l, "rung")...)
	expectNothing(t, l, 1500*time.Millisecond)
	check(t, f.native.XAdd(t.Context(), &goredis.XAddArgs{Stream: f.stream(), Values: []string{"body", "silent"}}).Err())
	expect(t, l, "silent")
}
