package kafka

import (
	"strings"
	"testing"
)

func TestPrivateTopicNamesAreDistinctAndLegal(t *testing.T) {
	long := strings.Repeat("x", 199)
	seen := map[string]bool{}
	for _, pair := range [][2]string{
		{"a.b", "c"}, {"a", "b.c"}, {"a", "b_c"}, {"a", "b"}, {"a.b", "ferry1"},
		{long + "1", long + "1"}, {long + "1", long + "2"}, {long + "2", long + "1"},
	} {
		for _, name := range privateTopics(pair[0], pair[1]) {
			compared := strings.ReplaceAll(name, "_", ".")
			if seen[compared] || len(name) > 249 {
				t.Errorf("%q is taken or too long", name)
			}
			seen[compared] = true
		}
	}
}
