package pulsar

import (
	"math"
	"unicode/utf16"

	"github.com/spaolacci/murmur3"
)

// partitioners hash a key; the partition is the remainder. The Go client's
// JavaStringHash keeps the sign bit and hashes bytes, so it is not Java's.
var partitioners = map[string]func(key string) uint32{
	"java": func(key string) (h uint32) {
		for _, r := range key {
			if r > math.MaxUint16 {
				var high rune
				high, r = utf16.EncodeRune(r)
				h = 31*h + uint32(high)
			}
			h = 31*h + uint32(r)
		}
		return h & math.MaxInt32
	},
	"go": func(key string) (h uint32) {
		for i := range len(key) {
			h = 31*h + uint32(key[i])
		}
		return h
	},
	"murmur3": func(key string) uint32 {
		h := murmur3.New32()
		_, _ = h.Write([]byte(key)) // it cannot fail
		return h.Sum32() & math.MaxInt32
	},
}
