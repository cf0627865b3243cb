package redis

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"syscall"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// quietDialer puts off a failure to dial until the connection's first use, where
// go-redis returns it like any other. A failed dial it would print to standard
// error, and after many it would dial only once a second, which costs leases.
func quietDialer(config *tls.Config) func(context.Context, string, string) (net.Conn, error) {
	dial := goredis.NewDialer(&goredis.Options{TLSConfig: config, DialTimeout: 5 * time.Second})
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return failedConn{fmt.Errorf("%w", err)}, nil // go-redis strips one layer from the error.
		}
		return conn, nil
	}
}

type failedConn struct{ err error }

func (c failedConn) Read([]byte) (int, error)       { return 0, c.err }
func (c failedConn) Write([]byte) (int, error)      { return 0, c.err }
func (failedConn) Close() error                     { return nil }
func (failedConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (failedConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (failedConn) SetDeadline(time.Time) error      { return nil }
func (failedConn) SetReadDeadline(time.Time) error  { return nil }
func (failedConn) SetWriteDeadline(time.Time) error { return nil }

// SyscallConn fails the pool's check, so one that nobody waited for is not used later.
func (c failedConn) SyscallConn() (syscall.RawConn, error) { return nil, c.err }
