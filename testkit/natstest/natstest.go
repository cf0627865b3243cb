// Package natstest runs a NATS server with JetStream inside the calling
// process, on loopback. It is the real server, so it behaves as a single node
// does in production.
package natstest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// startTimeout is generous because a restart first recovers every stream.
const startTimeout = time.Minute

// An Option changes the native options. It runs before each start, after the
// defaults: a free loopback port, JetStream in a temporary directory, no logs.
type Option func(*server.Options)

// Server is an embedded NATS server. Its methods are safe for concurrent use.
type Server struct {
	opts []Option
	dir  string
	addr *net.TCPAddr // fixed by the first start

	mu     sync.Mutex
	native *server.Server // nil while stopped
	closed bool
}

// Start runs a server until the test ends.
func Start(t testing.TB, opts ...Option) *Server {
	t.Helper()
	s, err := New(opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// New runs a server outside a test. The caller must Close it.
func New(opts ...Option) (*Server, error) {
	dir, err := os.MkdirTemp("", "natstest-")
	if err != nil {
		return nil, fmt.Errorf("natstest: %w", err)
	}
	s := &Server{opts: opts, dir: dir}
	if err := s.start(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	s.addr = s.native.Addr().(*net.TCPAddr)
	return s, nil
}

// URL returns nats://127.0.0.1:port. It stays the same across restarts.
func (s *Server) URL() string { return "nats://" + s.Addr() }

// Addr returns the host and port of URL.
func (s *Server) Addr() string { return s.addr.String() }

// Native returns the running server, or nil while it is stopped.
func (s *Server) Native() *server.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.native
}

// Stop shuts the server down and keeps its data for Restart. It is harmless twice.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
}

// Restart stops the server if it runs, then starts it on the same port and data.
func (s *Server) Restart() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.New("natstest: Restart after Close; use Stop to keep the data")
	}
	s.stop()
	return s.start()
}

// Close stops the server and deletes its data. It is harmless twice.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.stop()
	return os.RemoveAll(s.dir)
}

func (s *Server) start() error {
	opts := &server.Options{
		Host:      "127.0.0.1",
		Port:      server.RANDOM_PORT,
		JetStream: true,
		StoreDir:  s.dir,
		NoLog:     true,
		NoSigs:    true,
	}
	for _, opt := range s.opts {
		opt(opts)
	}
	if s.addr != nil {
		opts.Port = s.addr.Port
	}
	native, err := server.NewServer(opts)
	if err != nil {
		return fmt.Errorf("natstest: %w", err)
	}
	fatal := make(fatalLog, 1)
	if opts.NoLog {
		native.SetLogger(fatal, false, false)
	} else {
		native.ConfigureLogger()
	}
	native.Start()
	select {
	case err = <-fatal:
	default:
		if !native.ReadyForConnections(startTimeout) {
			err = fmt.Errorf("not ready after %v", startTimeout)
		}
	}
	if err != nil {
		native.Shutdown()
		return fmt.Errorf("natstest: %w", err)
	}
	s.native = native
	return nil
}

func (s *Server) stop() {
	if s.native != nil {
		s.native.Shutdown()
		s.native.WaitForShutdown()
		s.native = nil
	}
}

// fatalLog keeps the first fatal line, which is the only place where the
// server says why it did not start.
type fatalLog chan error

func (l fatalLog) Fatalf(format string, args ...any) {
	select {
	case l <- fmt.Errorf(format, args...):
	default:
	}
}
func (fatalLog) Noticef(string, ...any) {}
func (fatalLog) Warnf(string, ...any)   {}
func (fatalLog) Errorf(string, ...any)  {}
func (fatalLog) Debugf(string, ...any)  {}
func (fatalLog) Tracef(string, ...any)  {}
