package kafkatest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/kafka"
	"github.com/ferry/ferry/testkit/kafkatest"
)

func Example() {
	server, err := kafkatest.New() // in a test, kafkatest.Start(t)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	ctx := context.Background()
	bus, err := broker.Open(ctx, server.URL(), broker.Config{Source: "shop", Provision: true})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	if err := bus.Publish(ctx, "orders", &broker.Message{Body: []byte("o-1")}); err != nil {
		log.Fatal(err)
	}
	fmt.Println("confirmed by", bus.Driver().Abilities().System)
	// Output: confirmed by kafka
}
