// Package proxy is a loopback TCP proxy that tests put between a client and a
// server to cause network faults.
package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"
)

const dialTimeout = 10 * time.Second

// Proxy forwards connections to one target. Its methods are safe for concurrent use.
type Proxy struct {
	listener net.Listener
	target   string
	running  sync.WaitGroup

	mu          sync.Mutex
	changed     *sync.Cond // a blackhole lifted, or a link closed
	links       map[*link]struct{}
	accepted    int
	refuse      bool
	blackhole   bool
	dropReplies bool
}

// A link is one client's connection and its twin to the target.
type link struct {
	client, server *net.TCPConn // server is nil until dialled
	closed         bool
}

// Start runs a proxy to target (host:port) until the test ends.
func Start(t testing.TB, target string) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatalf("proxy: %v", err)
	}
	p := &Proxy{listener: listener, target: target, links: map[*link]struct{}{}}
	p.changed = sync.NewCond(&p.mu)
	ctx, cancel := context.WithCancel(context.Background())
	p.running.Go(func() { p.accept(ctx) })
	t.Cleanup(func() {
		cancel()
		p.Refuse(true)
		listener.Close()
		p.Cut()
		p.running.Wait()
	})
	return p
}

// Addr returns the host and port for clients to dial.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Accepted counts the connections made to the proxy, refused ones included, so
// that it also measures how often a client retries.
func (p *Proxy) Accepted() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Cut resets every open connection, at both ends. New ones still go through.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		p.reset(l)
	}
}

// Refuse resets each new connection as soon as it is made, and leaves open
// ones alone. The port stays bound, so the client may see the error on its
// first read rather than on dialling.
func (p *Proxy) Refuse(on bool) { p.set(&p.refuse, on) }

// Blackhole stops forwarding both ways, on old and new connections, and hides
// either end's close from the other. As in a network partition, held bytes
// arrive once it is lifted; Cut first to lose them.
func (p *Proxy) Blackhole(on bool) { p.set(&p.blackhole, on) }

// DropReplies discards what the target sends while requests still reach it.
// That leaves a gap in the stream, so most tests Cut before turning it off.
func (p *Proxy) DropReplies(on bool) { p.set(&p.dropReplies, on) }

func (p *Proxy) set(fault *bool, on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	*fault = on
	p.changed.Broadcast()
}

func (p *Proxy) accept(ctx context.Context) {
	for {
		conn, err := p.listener.Accept()
		if err != nil {
			return
		}
		l := &link{client: conn.(*net.TCPConn)}
		p.mu.Lock()
		p.accepted++
		if p.refuse {
			p.reset(l)
		} else {
			p.links[l] = struct{}{}
			p.running.Go(func() { p.serve(ctx, l) })
		}
		p.mu.Unlock()
	}
}

func (p *Proxy) serve(ctx context.Context, l *link) {
	if open, _ := p.await(l); !open {
		return
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	conn, err := dialer.DialContext(ctx, "tcp", p.target)

	p.mu.Lock()
	if err == nil {
		l.server = conn.(*net.TCPConn)
	}
	if err != nil || l.closed {
		p.reset(l)
		p.mu.Unlock()
		return
	}
	p.mu.Unlock()

	var pumps sync.WaitGroup
	pumps.Go(func() { p.pump(l, l.server, l.client) })
	p.pump(l, l.client, l.server)
	pumps.Wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	l.client.Close()
	l.server.Close()
	delete(p.links, l)
}

// pump forwards one direction until it ends, and passes on how it ended.
func (p *Proxy) pump(l *link, from, to *net.TCPConn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		open, dropReplies := p.await(l)
		if !open {
			return
		}
		if n > 0 && (from == l.client || !dropReplies) {
			_, err = to.Write(buf[:n])
		}
		if errors.Is(err, io.EOF) {
			_ = to.CloseWrite() // fails only if that end is gone, which the other pump sees
			return
		}
		if err != nil {
			p.mu.Lock()
			p.reset(l)
			p.mu.Unlock()
			return
		}
	}
}

// await blocks while the link is in a blackhole.
func (p *Proxy) await(l *link) (open, dropReplies bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.blackhole && !l.closed {
		p.changed.Wait()
	}
	return !l.closed, p.dropReplies
}

// reset closes both ends with a TCP reset. The caller holds p.mu.
func (p *Proxy) reset(l *link) {
	for _, conn := range []*net.TCPConn{l.client, l.server} {
		if conn != nil {
			_ = conn.SetLinger(0) // fails only if already closed
			conn.Close()
		}
	}
	l.closed = true
	delete(p.links, l)
	p.changed.Broadcast()
}
