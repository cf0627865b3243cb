package broker

import (
	"iter"
	"slices"

	"github.com/ferry/ferry/broker/driver"
)

// Headers are a message's own names and values, which may hold any bytes. Names
// are case-sensitive and may repeat. The zero value is empty, and changing a
// copy never changes the original.
type Headers struct{ list []driver.Header }

// Get returns the first value of a name, or "".
func (h Headers) Get(name string) string {
	value, _ := h.Lookup(name)
	return value
}

// Lookup is Get that tells an empty value from a missing one.
func (h Headers) Lookup(name string) (string, bool) {
	for _, header := range h.list {
		if header.Name == name {
			return header.Value, true
		}
	}
	return "", false
}

// Set makes value the only value of a name.
func (h *Headers) Set(name, value string) {
	h.Del(name)
	h.Add(name, value)
}

// Add appends a value, keeping any others of that name.
func (h *Headers) Add(name, value string) {
	// Clipping forces a new array, which is what keeps copies apart.
	h.list = append(slices.Clip(h.list), driver.Header{Name: name, Value: value})
}

// Del removes every value of a name.
func (h *Headers) Del(name string) {
	named := func(header driver.Header) bool { return header.Name == name }
	if slices.ContainsFunc(h.list, named) {
		h.list = slices.DeleteFunc(slices.Clone(h.list), named)
	}
}

// Len counts the values.
func (h Headers) Len() int { return len(h.list) }

// All yields every name and value. Brokers keep the order only among values of one name.
func (h Headers) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for _, header := range h.list {
			if !yield(header.Name, header.Value) {
				return
			}
		}
	}
}

// CollectHeaders is the inverse of Headers.All. It suits many headers, since each Add copies the earlier ones.
func CollectHeaders(all iter.Seq2[string, string]) Headers {
	var h Headers
	for name, value := range all {
		h.list = append(h.list, driver.Header{Name: name, Value: value})
	}
	return h
}
