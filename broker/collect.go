package broker

import (
	"iter"

	"github.com/ferry/ferry/broker/driver"
)

// CollectHeaders is the inverse of Headers.All. It suits many headers, since each Add copies the earlier ones.
func CollectHeaders(all iter.Seq2[string, string]) Headers {
	var h Headers
	for name, value := range all {
		h.list = append(h.list, driver.Header{Name: name, Value: value})
	}
	return h
}
