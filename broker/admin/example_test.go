package admin_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/admin"
	_ "github.com/ferry/ferry/broker/memory"
)

func ExampleClient_Redrive() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "mem://redrive", broker.Config{Source: "shop", Provision: true})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()
	running, stop := context.WithCancel(ctx)
	defer stop()
	_, err = bus.Subscribe(ctx, broker.Subscription{Topic: "orders", Group: "billing"}, func(context.Context, *broker.Message) error {
		stop()
		return broker.Permanent(errors.New("no such account"))
	})
	if err = errors.Join(err, bus.Publish(ctx, "orders", &broker.Message{}), bus.Run(running)); err != nil {
		fmt.Println(err)
		return
	}

	result, err := admin.New(bus, admin.Config{}).Redrive(ctx, admin.Selection{Topic: "orders", Group: "billing"}, admin.Run{})
	fmt.Println(result.Done, err)
	// Output: 1 <nil>
}
