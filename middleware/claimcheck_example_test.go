package middleware_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/middleware"
)

func openWithClaimCheck(ctx context.Context, url, dir string) (*broker.Bus, error) {
	store, err := middleware.NewDirStore(dir)
	if err != nil {
		return nil, err
	}
	claimCheck := middleware.ClaimCheck(middleware.ClaimCheckConfig{Store: store})
	return broker.Open(ctx, url, broker.Config{Source: "scanner", Provision: true, Middleware: []broker.Middleware{claimCheck}})
}

func ExampleClaimCheck() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "claims")
	check(err)
	defer os.RemoveAll(dir)
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := openWithClaimCheck(ctx, "mem://scans", dir)
	check(err)
	defer bus.Close()

	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "scans", Group: "ocr"}, func(ctx context.Context, m *broker.Message) error {
		fmt.Println("the broker carried", len(broker.Arrived(ctx).Body), "bytes, and the handler has", len(m.Body))
		stop()
		return nil
	})
	check(err)
	check(bus.Publish(ctx, "scans", &broker.Message{Body: make([]byte, 5_000_000)}))
	check(bus.Run(ctx))
	// Output: the broker carried 71 bytes, and the handler has 5000000
}
