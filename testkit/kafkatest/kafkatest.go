// Package kafkatest runs kfake, franz-go's imitation of a Kafka cluster, inside
// the test's process, on loopback. It needs no Java, but it is not Apache Kafka:
// confirm anything that depends on timing or on a broker setting against that.
package kafkatest

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
)

// Server is an embedded cluster. Its methods are safe for concurrent use.
type Server struct {
	opts  []kfake.Opt
	dir   string
	addrs []string // fixed by the first start

	mu      sync.Mutex
	cluster *kfake.Cluster // nil while stopped
	closed  bool
}

// Start runs a cluster until the test ends. By default it has one broker,
// keeps its data in a temporary directory and allows session timeouts down to
// a second; opts override that.
func Start(t testing.TB, opts ...kfake.Opt) *Server {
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

// New is like Start, for a cluster that outlives one test. The caller must Close it.
func New(opts ...kfake.Opt) (*Server, error) {
	dir, err := os.MkdirTemp("", "kafkatest-")
	if err != nil {
		return nil, fmt.Errorf("kafkatest: %w", err)
	}
	defaults := []kfake.Opt{kfake.NumBrokers(1), kfake.DataDir(dir), kfake.GroupMinSessionTimeout(time.Second)}
	s := &Server{opts: append(defaults, opts...), dir: dir}
	if err := s.Restart(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.addrs = s.cluster.ListenAddrs()
	ports := make([]int, len(s.addrs))
	for i, addr := range s.addrs {
		parsed, err := netip.ParseAddrPort(addr)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("kafkatest: %w", err), s.Close())
		}
		ports[i] = int(parsed.Port())
	}
	s.opts = append(s.opts, kfake.Ports(ports...))
	return s, nil
}

// URL returns kafka://127.0.0.1:port, listing every broker. It stays the same
// across restarts.
func (s *Server) URL() string { return "kafka://" + strings.Join(s.addrs, ",") }

// Addr returns the first broker's host and port.
func (s *Server) Addr() string { return s.addrs[0] }

// Native returns the running cluster, or nil while it is stopped. Use it to
// inject faults; they do not survive a restart.
func (s *Server) Native() *kfake.Cluster {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cluster
}

// Stop shuts the cluster down and keeps its data for Restart. It is harmless twice.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
}

// Restart stops the cluster if it runs, then starts it on the same ports and data.
func (s *Server) Restart() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.New("kafkatest: Restart after Close; use Stop to keep the data")
	}
	s.stop()
	cluster, err := kfake.NewCluster(s.opts...)
	if err != nil {
		return fmt.Errorf("kafkatest: %w", err)
	}
	s.cluster = cluster
	return nil
}

// Close stops the cluster and deletes its data. It is harmless twice.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.stop()
	return os.RemoveAll(s.dir)
}

func (s *Server) stop() {
	if s.cluster != nil {
		s.cluster.Close()
		s.cluster = nil
	}
}
