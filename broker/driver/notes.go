package driver

import "context"

// Notebook is a Group that keeps one short text in the broker, shared by its
// members. With it the engine finds a message that kills the process.
//
// The engine reads and rewrites the text when a lane gets its first delivery or
// a Repeated one, when such a lane ends, and around each suspect's attempt. The
// last writer wins. After an error the engine goes on unprotected, and says so.
// A text that nobody has written for an hour may be dropped.
type Notebook interface {
	// NoteSize is the longest text, in bytes: at least 128.
	NoteSize() int
	// ReadNote returns what was last written, by any member, or "" if nothing was.
	ReadNote(ctx context.Context) (string, error)
	// WriteNote returns once the text would outlast this process. The text is
	// never empty, and holds only ASCII letters, digits, '-', '_' and '.'.
	WriteNote(ctx context.Context, text string) error
}
