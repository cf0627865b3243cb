package sqs

import (
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestNoTwoNamesMapToOne(t *testing.T) {
	names := []string{""}
	for i := 0; len(names[i]) < 4; i++ {
		for _, c := range "a._-" {
			names = append(names, names[i]+string(c))
		}
	}
	long := strings.Repeat("a.", 99)
	names = append(names[1:], long+"a", long+"b", strings.Repeat("a", 75), strings.Repeat("a", 76), "a--a--a", "a.a.a", "a__a__a")

	allowed := regexp.MustCompile(`^[\w-]{1,75}\.fifo$`)
	seen := map[string][]string{}
	add := func(parts ...string) {
		name := new(Config).queueName(parts...)
		if other, taken := seen[name]; taken || !allowed.MatchString(name) {
			t.Fatalf("%q maps to %q, which is malformed or also %q", parts, name, other)
		}
		seen[name] = parts
	}
	for i, topic := range names {
		add(topic)
		for _, group := range names[:20+i%8] {
			add(topic, group)
		}
	}
}

func TestRenewalStopsShortOfTwelveHours(t *testing.T) {
	l, now := &lane{lease: time.Hour}, time.Now()
	for held, want := range map[time.Duration]time.Duration{time.Hour: time.Hour, 11*time.Hour + 30*time.Minute: 30*time.Minute - requestTimeout} {
		if got := l.visibility(renewal, &hold{received: now.Add(-held)}, now); got != want {
			t.Errorf("after %v the renewal is %v, want %v", held, got, want)
		}
	}
}
