package kafka

import (
	"slices"
	"strings"
	"testing"
)

func TestPrivateTopicNamesNeverChange(t *testing.T) {
	want := []string{
		"orders.billing.ferry1.redrive",
		"orders.billing.ferry1.wait-5s", "orders.billing.ferry1.wait-1m", "orders.billing.ferry1.wait-15m",
	}
	if got := privateTopics("orders", "billing"); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	if got := cursorTopic("orders.billing.dlq"); got != "orders.billing.dlq.readers.ferry1.cursors" {
		t.Errorf("got %q", got)
	}
	if got := privateTopics("orders", "eu.billing")[0]; got != "orders.eu.billing.ferry1-141826c1e8870747.redrive" {
		t.Errorf("got %q", got)
	}
}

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
