package driver_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/memory"
)

// loud is a driver that prints what it sends, and leaves the rest to another.
type loud struct{ driver.Driver }

func (d loud) Topic(ctx context.Context, spec driver.TopicSpec) (driver.Sender, error) {
	sender, err := d.Driver.Topic(ctx, spec)
	if err != nil {
		return nil, err
	}
	return loudSender{sender, spec.Name}, nil
}

type loudSender struct {
	driver.Sender
	topic string
}

func (s loudSender) Send(ctx context.Context, records []driver.Record) []error {
	for _, r := range records {
		fmt.Printf("%s <- %s: %s\n", s.topic, r.Key, r.Body)
	}
	return s.Sender.Send(ctx, records)
}

func init() {
	driver.Register("loud", func(context.Context, string, driver.Env) (driver.Driver, error) {
		d, err := memory.New(memory.Config{})
		if err != nil {
			return nil, err
		}
		return loud{d}, nil
	})
}

func Example() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "loud://", broker.Config{Source: "shop", Provision: true})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	if err := bus.Publish(ctx, "orders", &broker.Message{Key: "acme", Body: []byte("o-1")}); err != nil {
		log.Fatal(err)
	}
	// Output: orders <- acme: o-1
}
