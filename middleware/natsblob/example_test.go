package natsblob_test

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/middleware/natsblob"
	"github.com/ferry/ferry/testkit/natstest"
)

func Example() {
	if err := sendScan(); err != nil {
		fmt.Println(err)
	}
	// Output: a scan of 2097152 bytes
}

func sendScan() error {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	server, err := natstest.New()
	if err != nil {
		return err
	}
	defer server.Close()
	conn, err := nats.Connect(server.URL())
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	bucket, err := js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{Bucket: "claims", TTL: 30 * 24 * time.Hour})
	if err != nil {
		return err
	}
	store, err := natsblob.New(bucket)
	if err != nil {
		return err
	}

	// The bus may be on any broker.
	claimCheck := middleware.ClaimCheck(middleware.ClaimCheckConfig{Store: store})
	bus, err := broker.Open(ctx, "mem://scans", broker.Config{Source: "scanner", Provision: true, Middleware: []broker.Middleware{claimCheck}})
	if err != nil {
		return err
	}
	defer bus.Close()
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "scans", Group: "archive"}, func(_ context.Context, m *broker.Message) error {
		fmt.Println("a scan of", len(m.Body), "bytes")
		stop()
		return nil
	})
	if err != nil {
		return err
	}
	if err := bus.Publish(ctx, "scans", &broker.Message{Body: make([]byte, 2<<20)}); err != nil {
		return err
	}
	return bus.Run(ctx)
}
