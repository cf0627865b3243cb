package rabbit_test

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/rabbit"
)

// cutAfter stands in front of the broker, and hangs up on a client's nth write:
// 2 is its credentials, and 3 leads on to the virtual host.
func cutAfter(t *testing.T, n int, target string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() { listener.Close(); running.Wait() })
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := net.Dial("tcp", target); err == nil {
				running.Go(func() { _, _ = io.Copy(client, server) })
				buf := make([]byte, 4096)
				for i := 1; i <= n; i++ {
					if size, _ := client.Read(buf); i < n {
						_, _ = server.Write(buf[:size])
					}
				}
				server.Close()
			}
			client.Close()
		}
	})
	return listener.Addr().String()
}

func TestConnectionCutDuringLoginIsNoRefusal(t *testing.T) {
	t.Parallel()
	h := shared(t)
	for _, n := range []int{2, 3} {
		cutter := cutAfter(t, n, h.url.Host)
		_, err := rabbit.New(h.ctx, h.config(func(c *rabbit.Config) { c.Hosts = []string{cutter} }))
		wantError(t, err, broker.ErrUnavailable, "during the login")
		h.driver(func(c *rabbit.Config) { c.Hosts = []string{cutter, h.url.Host} })
	}

	_, err := rabbit.New(h.ctx, h.config(func(c *rabbit.Config) { c.Password = "not-the-one" }))
	wantError(t, err, broker.ErrRejected, "refused the login")
	_, err = rabbit.New(h.ctx, h.config(func(c *rabbit.Config) { c.VHost += "-missing" }))
	wantError(t, err, broker.ErrRejected, "refused the login")
}
