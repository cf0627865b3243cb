package main

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/ferry/ferry/internal/view"
)

// diagnostics is standard error. Errors quote the command line, brokers and
// messages, so all that is written loses its credentials and control characters.
type diagnostics struct {
	terminal bool

	mu     sync.Mutex
	w      io.Writer
	status bool // a line of progress is showing
}

func newDiagnostics(w io.Writer) *diagnostics { return &diagnostics{w: w, terminal: isTerminal(w)} }

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

var (
	userInfo        = regexp.MustCompile(`://\S*@`)
	secretParameter = regexp.MustCompile(`(?i)([?&][a-z_.-]*(?:password|secret|token)[a-z_]*=)[^&\s"]+`)
)

func redact(s string) string {
	return secretParameter.ReplaceAllString(userInfo.ReplaceAllString(s, "://***@"), "$1***")
}

const eraseLine = "\r\x1b[K"

func (d *diagnostics) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	text := view.Block(redact(string(p)))
	if d.status {
		text, d.status = eraseLine+text, false
	}
	_, err := io.WriteString(d.w, text)
	return len(p), err
}

// progress shows a status until stop is called: in place on a terminal, and
// otherwise as a line every ten seconds. Quick work shows none.
func (d *diagnostics) progress(status func() string) (stop func()) {
	every := 10 * time.Second
	if d.terminal {
		every = 250 * time.Millisecond
	}
	began, done := time.Now(), make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		ticker := time.NewTicker(every)
		defer ticker.Stop()
		for {
			select {
			case <-done:
				return
			case <-ticker.C:
				d.show(fmt.Sprintf("%s (%s)", status(), age(time.Since(began))))
			}
		}
	})
	return sync.OnceFunc(func() {
		close(done)
		showing.Wait()
		fmt.Fprint(d) // erases the line
	})
}

func (d *diagnostics) show(status string) {
	if !d.terminal {
		fmt.Fprintln(d, status)
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.status = true
	fmt.Fprint(d.w, eraseLine, view.Line(status))
}

// working shows that a call is under way, when it has no progress of its own to tell.
func working[T any](a *app, doing string, call func() (T, error)) (T, error) {
	defer a.stderr.progress(func() string { return doing })()
	return call()
}
