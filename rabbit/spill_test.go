package rabbit_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/rabbit"
)

// openFiles returns a path to each file of dir that this process has open.
func openFiles(t *testing.T, dir string) (paths []string) {
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	if len(descriptors) == 0 {
		t.Skip("the test needs /proc")
	}
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, dir) {
			paths = append(paths, path)
		}
	}
	return paths
}

const largeCount, largeSize = 40, 64 << 10

func largeBody(i int) []byte { return bytes.Repeat(fmt.Appendf(nil, "secret%02d", i), largeSize/8) }

// largeBacklog fills a group whose window has room for four of its messages.
func (h *host) largeBacklog(dir string, log *slog.Logger) driver.Group {
	d := h.driver(shards(1), func(c *rabbit.Config) { c.SpillDir = dir })
	spec := h.spec("g")
	spec.WindowBytes, spec.Logger = 4*largeSize, log
	g := h.group(d, spec)
	records := make([]driver.Record, largeCount)
	for i := range records {
		records[i].Body = largeBody(i)
	}
	if errs := h.sender(d).Send(h.ctx, records); errs != nil {
		h.t.Fatal(errs)
	}
	return g
}

func (h *host) wantLarge(l driver.Lane, from, to int) {
	h.t.Helper()
	for i, got := range h.fetch(l, to-from) {
		if !bytes.Equal(got.Body, largeBody(from+i)) {
			h.t.Fatalf("delivery %d has %d bytes, starting %.8q", from+i, len(got.Body), got.Body)
		}
		must(h.t, l.Ack(h.ctx, []driver.Receipt{got.Receipt}))
	}
}

func TestBodiesBeyondWindowBytesWaitOnDisk(t *testing.T) {
	t.Parallel()
	h, dir := shared(t), t.TempDir()
	m := h.join(h.largeBacklog(dir, slog.New(slog.DiscardHandler)))
	// spilled waits until all but four of so many messages are on disk.
	spilled := func(messages int) (path string) {
		t.Helper()
		var stored []byte
		eventually(t, "the bodies to reach the disk", func() bool {
			for _, path = range openFiles(t, dir) {
				stored, _ = os.ReadFile(path)
			}
			return len(stored)/largeSize == messages-4
		})
		if bytes.Contains(stored, []byte("secret")) {
			t.Error("a body is on disk in the clear")
		}
		if names, _ := os.ReadDir(dir); len(names) > 0 {
			t.Errorf("a crash would leave %v behind", names)
		}
		return path
	}

	l := h.accept(m)
	spilled(largeCount)
	h.wantLarge(l, 0, 10)
	must(t, l.Close(h.ctx, nil))

	// A damaged file is an error, and the broker still has the messages.
	l = h.accept(m)
	must(t, os.Truncate(spilled(largeCount-10), 0))
	h.wantLarge(l, 10, 14)
	_, err := l.Fetch(h.ctx, make([]driver.Delivery, 1), 1)
	wantError(t, err, nil, "spill_dir")
	must(t, l.Close(h.ctx, nil))

	h.wantLarge(h.accept(m), 14, largeCount)
	eventually(t, "the files to close", func() bool { return len(openFiles(t, dir)) == 0 })
}

type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestUnwritableSpillDirIsLoggedAndLosesNothing(t *testing.T) {
	t.Parallel()
	h, dir, lines := shared(t), t.TempDir(), make(logLines, largeCount)
	g := h.largeBacklog(dir, slog.New(slog.NewTextHandler(lines, nil)))
	must(t, os.Remove(dir))
	l := h.accept(h.join(g))
	if line := receive(t, lines); !strings.Contains(line, "spill_dir") {
		t.Errorf("the log does not name the way out: %s", line)
	}
	h.wantLarge(l, 0, largeCount)
	if len(lines) > 0 {
		t.Errorf("it logged %d more lines", len(lines))
	}
}
