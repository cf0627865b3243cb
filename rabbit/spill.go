package rabbit

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// The broker pushes a whole prefetch of messages whatever their size, and AMQP
// 0-9-1 has no safe way to slow it. A smaller prefetch needs a new consumer, and
// reorders what the last one gave back. An unread socket stalls every shard,
// hides a lost connection, and is dropped by the broker. So bodies beyond the
// member's budget wait in temporary files. The broker still has them, so the
// files need not survive anything.

const (
	// smallBody is not worth two system calls.
	smallBody = 1 << 10
	// segmentSize is where a new file begins, so that read bodies free their space.
	segmentSize = 16 << 20
	// diskPatience is how long a file operation, which nothing can cancel, may hold up a lane.
	diskPatience = 2 * time.Second
)

var errDiskHangs = errors.New("the disk does not answer")

// spill keeps the bodies that wait in a member's inboxes within a budget.
type spill struct {
	dir    string
	budget int64
	socket *socket
	log    *slog.Logger

	inMemory atomic.Int64
	overdue  atomic.Int64 // file operations that were given up on and have not returned

	writing sync.Mutex // also guards warned
	warned  bool
}

// shelf is one inbox's part of a spill. It has files of its own, so that a
// stuck shard keeps no other's space. The inbox's lock guards it.
type shelf struct {
	*spill
	current *segment
}

// segment is a file without a name, encrypted with a key that only it knows.
type segment struct {
	file   segmentFile
	cipher cipher.AEAD
	size   int64
	bodies int // not yet forgotten
}

type segmentFile interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Name() string
}

// spilled is a body's place on disk.
type spilled struct {
	segment *segment
	at      int64
	size    int
}

// onDisk runs a file operation, unless an earlier one still hangs. After an
// error the operation may be running yet, so nothing that it writes may be read.
func (s *spill) onDisk(operation func() error) error {
	if s.overdue.Load() > 0 {
		return errDiskHangs
	}
	var decided atomic.Bool
	done := make(chan error, 1)
	go func() {
		done <- operation()
		if decided.Swap(true) {
			s.overdue.Add(-1)
		}
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(diskPatience):
		if decided.Swap(true) {
			return <-done
		}
		s.overdue.Add(1)
		return errDiskHangs
	}
}

// store moves a body to disk if it does not fit the budget. If it returns nil
// the body stays in memory, and counts until it is given to forget.
func (s *shelf) store(body []byte, mustStay bool) *spilled {
	size := int64(len(body))
	if s.inMemory.Add(size) <= s.budget || mustStay || size <= smallBody {
		return nil
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	defer s.socket.holdReads()() // or the client would buffer what outran the disk
	place, err := s.write(body)
	if err != nil {
		if !s.warned {
			s.warned = true
			s.log.Error("ferry: prefetched messages exceed WindowBytes and stay in memory; set spill_dir to a writable directory with room", "error", err)
		}
		return nil
	}
	s.inMemory.Add(-size)
	return place
}

func (s *shelf) write(body []byte) (*spilled, error) {
	if s.current == nil || s.current.size >= segmentSize {
		var fresh *segment // if it comes too late, the collector closes its file
		if err := s.onDisk(func() (err error) {
			fresh, err = newSegment(s.dir)
			return err
		}); err != nil {
			return nil, err
		}
		s.current = fresh
	}
	g := s.current
	g.bodies++
	sealed := g.cipher.Seal(nil, nil, body, nil)
	place := &spilled{segment: g, at: g.size, size: len(sealed)}
	if err := s.onDisk(func() error {
		_, err := g.file.WriteAt(sealed, place.at)
		return err
	}); err != nil {
		s.release(g)
		return nil, err
	}
	g.size += int64(place.size)
	return place, nil
}

func newSegment(dir string) (*segment, error) {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // it never fails
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	g := &segment{}
	if g.cipher, err = cipher.NewGCMWithRandomNonce(block); err != nil {
		return nil, err
	}
	if g.file, err = os.CreateTemp(dir, "ferry-rabbit-"); err != nil {
		return nil, err
	}
	_ = os.Remove(g.file.Name()) // so that a crash leaves nothing
	return g, nil
}

// checkSpillDir finds a mistake at the start, rather than under the first backlog.
func checkSpillDir(dir string) error {
	g, err := newSegment(dir)
	if err == nil {
		g.close()
	}
	return err
}

func (g *segment) close() {
	_ = g.file.Close()
	_ = os.Remove(g.file.Name()) // Windows cannot remove an open file
}

func (s *spill) read(p *spilled) (body []byte, err error) {
	sealed := make([]byte, p.size)
	err = s.onDisk(func() error {
		_, err := p.segment.file.ReadAt(sealed, p.at)
		return err
	})
	if err == nil {
		body, err = p.segment.cipher.Open(sealed[:0], nil, sealed, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("rabbit: reading a prefetched body back from spill_dir: %w", err)
	}
	return body, nil
}

// forget frees what store counted or wrote for messages that have left an inbox.
func (s *shelf) forget(messages []waiting) {
	var inMemory int64
	for _, m := range messages {
		if m.spilled == nil {
			inMemory += int64(len(m.Body))
		} else {
			s.release(m.spilled.segment)
		}
	}
	s.inMemory.Add(-inMemory)
}

func (s *shelf) release(g *segment) {
	if g.bodies--; g.bodies > 0 {
		return
	}
	closing := sync.OnceFunc(g.close)
	if s.onDisk(func() error { closing(); return nil }) != nil {
		go closing() // it ends when the disk answers
	}
	if s.current == g {
		s.current = nil
	}
}
