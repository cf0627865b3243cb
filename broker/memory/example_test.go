package memory_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/memory"
)

// A broker that is like SQS refuses what SQS would.
func Example() {
	d, err := memory.New(memory.Config{Like: "sqs"})
	if err != nil {
		log.Fatal(err)
	}
	bus, err := broker.New(d, broker.Config{Source: "shop", Provision: true})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()

	err = bus.Publish(context.Background(), "scans", &broker.Message{Body: make([]byte, 300<<10)})
	fmt.Println(errors.Is(err, broker.ErrTooLarge))
	// Output: true
}
