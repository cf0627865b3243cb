package wire

import (
	"strconv"
	"strings"
	"time"

	"github.com/ferry/ferry/broker/driver"
)

const (
	failureVersion = "1"
	maxError       = 1024
	maxStack       = 4096
)

// Failure says where and why a message was given up.
type Failure struct {
	Topic, Group string
	Position     driver.Position
	First, Last  time.Time
	Attempts     int
	Error, Stack string
	Cause        error // not written
}

// Cap cuts the error and stack to their limits.
func (f *Failure) Cap() {
	f.Error, f.Stack = cut(f.Error, maxError), cut(f.Stack, maxStack)
}

// Shrink halves the stack, or when that is gone the error, for a dead letter
// that does not fit. It reports false when nothing is left to cut.
func (f *Failure) Shrink() bool {
	switch {
	case f.Stack != "":
		f.Stack = cut(f.Stack, len(f.Stack)/2)
	case f.Error != "":
		f.Error = cut(f.Error, len(f.Error)/2)
	default:
		return false
	}
	return true
}

// cut returns at most n bytes of valid UTF-8, which every broker and database can hold.
func cut(s string, n int) string {
	return strings.ToValidUTF8(s[:min(len(s), n)], "")
}

func (f *Failure) headers() []driver.Header {
	var headers []driver.Header
	add := func(name, value string) {
		if value != "" {
			headers = append(headers, driver.Header{Name: failurePrefix + name, Value: value})
		}
	}
	add("version", failureVersion)
	add("topic", f.Topic)
	add("group", f.Group)
	add("partition", strconv.Itoa(f.Position.Partition))
	if f.Position.Offset >= 0 {
		add("offset", strconv.FormatInt(f.Position.Offset, 10))
	}
	add("ref", f.Position.Ref)
	add("first-failed", formatTime(f.First))
	add("last-failed", formatTime(f.Last))
	add("attempts", strconv.Itoa(f.Attempts))
	add("error", f.Error)
	add("stack", f.Stack)
	return headers
}

// ReadFailure finds the failure in a dead letter's headers.
func ReadFailure(headers []driver.Header) (Failure, bool) {
	var values map[string]string
	for _, h := range headers {
		if name, ok := strings.CutPrefix(h.Name, failurePrefix); ok {
			if values == nil {
				values = map[string]string{}
			}
			values[name] = h.Value
		}
	}
	if values["version"] != failureVersion {
		return Failure{}, false
	}
	f := Failure{
		Topic: values["topic"], Group: values["group"], Error: values["error"], Stack: values["stack"],
		Position: parsePosition(values["partition"], values["offset"], values["ref"]),
	}
	if n, err := strconv.Atoi(values["attempts"]); err == nil {
		f.Attempts = n
	}
	parseTime(values["first-failed"], &f.First)
	parseTime(values["last-failed"], &f.Last)
	return f, true
}
