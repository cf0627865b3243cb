// Package marks records which offsets of a log are dealt with, for brokers that
// cannot remove a dead letter from the middle of one.
package marks

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"errors"
	"io"
	"math/bits"
	"strconv"
	"strings"
)

// The text form, version 1, is this tag, the floor, a colon, and unpadded
// URL-safe base64 of a deflated bitmap. Its lowest bit is the floor rounded down to a multiple of 8.
const tag = "marks1:"

const maxBitmap = 64 << 20

// Set holds every offset below its floor, and one bit for each above. The zero value is empty.
type Set struct {
	floor  int64
	bitmap []byte
}

// Floor is the least offset that is not in the set.
func (s *Set) Floor() int64 { return s.floor }

func (s *Set) bit(offset int64) (index int64, mask byte) {
	return offset/8 - s.floor/8, 1 << (offset % 8)
}

// Has reports whether an offset is in the set.
func (s *Set) Has(offset int64) bool {
	if offset < s.floor {
		return true
	}
	i, mask := s.bit(offset)
	return i < int64(len(s.bitmap)) && s.bitmap[i]&mask != 0
}

// Add adds the offsets from one up to, but not including, another.
func (s *Set) Add(from, to int64) {
	if from <= s.floor {
		s.raise(to)
		return
	}
	for offset := from; offset < to; offset++ {
		i, mask := s.bit(offset)
		if short := i + 1 - int64(len(s.bitmap)); short > 0 {
			s.bitmap = append(s.bitmap, make([]byte, short)...)
		}
		s.bitmap[i] |= mask
	}
}

func (s *Set) raise(floor int64) {
	for floor = max(floor, s.floor); s.Has(floor); {
		floor++
	}
	s.bitmap, s.floor = s.bitmap[min(floor/8-s.floor/8, int64(len(s.bitmap))):], floor
	if len(s.bitmap) > 0 {
		s.bitmap[0] &^= 1<<(floor%8) - 1
	}
}

// Above counts the offsets in the set that are above its floor.
func (s *Set) Above() (n int64) {
	for _, b := range s.bitmap {
		n += int64(bits.OnesCount8(b))
	}
	return n
}

// String is the stored form.
func (s *Set) String() string {
	var packed bytes.Buffer
	if s.Above() > 0 {
		w, _ := flate.NewWriter(&packed, flate.BestSpeed) // the level is valid, and a buffer takes any write
		_, _ = w.Write(s.bitmap)
		_ = w.Close()
	}
	return tag + strconv.FormatInt(s.floor, 10) + ":" + base64.RawURLEncoding.EncodeToString(packed.Bytes())
}

// Parse reads the stored form. Empty text is the empty set.
func Parse(text string) (*Set, error) {
	s := &Set{}
	if text == "" {
		return s, nil
	}
	rest, tagged := strings.CutPrefix(text, tag)
	floor, encoded, _ := strings.Cut(rest, ":")
	n, err := strconv.ParseUint(floor, 10, 62)
	packed, encodingErr := base64.RawURLEncoding.DecodeString(encoded)
	if err = errors.Join(err, encodingErr); err == nil && len(packed) > 0 {
		s.bitmap, err = io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(packed)), maxBitmap))
	}
	if !tagged || err != nil {
		return nil, errors.New("the record of which letters were redriven is damaged, or is from a later Ferry")
	}
	s.floor = int64(n)
	s.raise(s.floor)
	return s, nil
}
