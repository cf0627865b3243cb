package kafka_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/kafka"
	"github.com/ferry/ferry/testkit/kafkatest"
)

func ExampleConsumerGroup() {
	server, err := kafkatest.New()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	bus, err := broker.Open(ctx, server.URL(), broker.Config{Source: "billing", Provision: true})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()

	handle := func(_ context.Context, m *broker.Message) error {
		fmt.Println(m.Key, string(m.Body))
		cancel()
		return nil
	}
	_, err = bus.Subscribe(ctx, broker.Subscription{
		Topic: "orders", Group: "billing",
		Options: []driver.Option{kafka.ConsumerGroup("prod-billing-v2")},
	}, handle)
	if err == nil {
		err = bus.Publish(ctx, "orders", &broker.Message{Key: "order-1", Body: []byte("placed")})
	}
	if err == nil {
		err = bus.Run(ctx)
	}
	fmt.Println(err)
	// Output:
	// order-1 placed
	// <nil>
}

func ExampleNew() {
	ctx := context.Background()
	d, err := kafka.New(ctx, kafka.Config{
		Hosts:   []string{"kafka-1:9093", "kafka-2:9093"},
		TLS:     &tls.Config{},
		SASL:    scram.Auth{User: "billing", Pass: os.Getenv("KAFKA_PASSWORD")}.AsSha512Mechanism(),
		Options: []kgo.Opt{kgo.Rack("eu-west-1a")},

		Partitions: 24, Retention: 30 * 24 * time.Hour,
	})
	if err != nil {
		log.Fatal(err)
	}
	bus, err := broker.New(d, broker.Config{Source: "billing", Provision: true})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
}
