package main

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// A timeFlag is a time with its zone, or a duration before now.
type timeFlag struct{ time.Time }

func (f *timeFlag) Type() string   { return "time" }
func (f *timeFlag) String() string { return moment(f.Time) }

func (f *timeFlag) Set(s string) (err error) {
	if f.Time, err = time.Parse(time.RFC3339, strings.Replace(s, " ", "T", 1)); err == nil {
		return nil
	}
	ago, err := time.ParseDuration(s)
	if digits, ok := strings.CutSuffix(s, "d"); ok {
		var days uint64
		days, err = strconv.ParseUint(digits, 10, 16)
		ago = time.Duration(days) * 24 * time.Hour
	}
	if err != nil || ago < 0 {
		return errors.New("give how long ago, as in 90m or 2d, or a time with its zone, as in 2026-03-01T14:00:00Z")
	}
	f.Time = time.Now().Add(-ago)
	return nil
}

func checkRange(since, until timeFlag) error {
	if !until.IsZero() && !since.Before(until.Time) {
		return usagef("the range is empty: it starts at %s and ends at %s", &since, &until)
	}
	return nil
}
