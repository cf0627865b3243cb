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
		if f.IsZero() { // a script's unset time must not widen a purge to everything
			return errors.New("that is the zero time, which would set no limit: give a real one, or leave the flag out")
		}
		return nil
	}
	var ago durationFlag
	if ago.Set(s) != nil {
		return errors.New("give how long ago, as in 90m or 2d, or a time with its zone, as in 2026-03-01T14:00:00Z")
	}
	f.Time = time.Now().Add(-time.Duration(ago))
	return nil
}

// A durationFlag also takes whole days.
type durationFlag time.Duration

func (f *durationFlag) Type() string { return "duration" }

func (f *durationFlag) String() string {
	if *f == 0 {
		return "" // so that help shows no default
	}
	return time.Duration(*f).String()
}

func (f *durationFlag) Set(s string) error {
	d, err := time.ParseDuration(s)
	if digits, ok := strings.CutSuffix(s, "d"); ok {
		var days uint64
		days, err = strconv.ParseUint(digits, 10, 16)
		d = time.Duration(days) * 24 * time.Hour
	}
	if err != nil || d < 0 {
		return errors.New("give a length of time, as in 90m or 2d")
	}
	*f = durationFlag(d)
	return nil
}

func checkRange(since, until timeFlag) error {
	if !until.IsZero() && !since.Before(until.Time) {
		return usagef("the range is empty: it starts at %s and ends at %s", &since, &until)
	}
	return nil
}
