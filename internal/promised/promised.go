// Package promised compares what the project offers with a committed list, a promise to a line.
package promised

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// Check fails for each line of the file that is no longer offered, and for each
// offer that the file lacks. With FERRY_RECORD_API=true it adds the latter to
// the file instead. It never removes a line.
func Check(t *testing.T, file string, offered []string) {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	promises := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range Missing(promises, offered) {
		t.Errorf("incompatible change: %s promises\n\t%s", file, line)
	}
	added := Missing(offered, promises)
	if os.Getenv("FERRY_RECORD_API") != "true" {
		for _, line := range added {
			t.Errorf("not in %s; if it is worth keeping for good, run make api:\n\t%s", file, line)
		}
		return
	}
	all := slices.Compact(slices.Sorted(slices.Values(append(promises, added...))))
	if err := os.WriteFile(file, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
		t.Fatal(err)
	}
}

// Missing returns the lines of wanted that are not among have.
func Missing(wanted, have []string) []string {
	have = slices.Sorted(slices.Values(have))
	return slices.DeleteFunc(slices.Clone(wanted), func(line string) bool {
		_, found := slices.BinarySearch(have, line)
		return found
	})
}
