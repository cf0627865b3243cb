package rabbit

import (
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	corkSize = 64 << 10
	// longestHold keeps a disk that hangs from hiding the end of the connection.
	longestHold = 100 * time.Millisecond
)

// socket gathers the writes of a batch. The client flushes after every publish
// and acknowledgement, which would cost a system call each.
type socket struct {
	net.Conn
	raw net.Conn // beneath any TLS, whose Close can block

	hold atomic.Pointer[chan struct{}] // closed when reading may go on

	mu      sync.Mutex
	corks   int
	pending []byte
}

// Read closes the socket on failure. The client's own shutdown waits for a
// lock that a blocked writer holds.
func (s *socket) Read(p []byte) (int, error) {
	if hold := s.hold.Load(); hold != nil {
		select {
		case <-*hold:
		case <-time.After(longestHold):
		}
	}
	n, err := s.Conn.Read(p)
	if err != nil {
		_ = s.Close()
	}
	return n, err
}

// holdReads slows reading until resume is called. Holds must not overlap.
func (s *socket) holdReads() (resume func()) {
	if s == nil { // the user dialled
		return func() {}
	}
	hold := make(chan struct{})
	s.hold.Store(&hold)
	return func() {
		s.hold.Store(nil)
		close(hold)
	}
}

func (s *socket) Close() error { return s.raw.Close() }

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.corks > 0 && len(s.pending)+len(p) <= corkSize {
		s.pending = append(s.pending, p...)
		return len(p), nil
	}
	if err := s.flush(); err != nil {
		return 0, err
	}
	return s.Conn.Write(p)
}

// batch runs write, which must await no reply, with small writes held back. A
// failure to send them ends the connection, which is how callers learn of it.
func (s *socket) batch(write func()) {
	if s == nil { // the user dialled
		write()
		return
	}
	s.mu.Lock()
	s.corks++
	s.mu.Unlock()
	write()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks--
	_ = s.flush()
}

func (s *socket) flush() error {
	if len(s.pending) == 0 {
		return nil
	}
	_, err := s.Conn.Write(s.pending)
	s.pending = s.pending[:0]
	if err != nil {
		_ = s.Close()
	}
	return err
}
