package registry_test

import (
	"context"
	"fmt"
	"os"

	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/codec/avro"
	"github.com/ferry/ferry/broker/codec/registry"
)

func Example() {
	server := srfake.New()
	defer server.Close()
	ctx, url := context.Background(), server.URL()

	type Payment struct {
		Cents int32 `avro:"cents"`
	}
	payments := broker.Topic[Payment]{Name: "payments", Codec: avro.Must(avro.For[Payment]("shop"))}

	reg, err := registry.New(registry.Config{
		URLs:     []string{url},
		Username: os.Getenv("REGISTRY_KEY"), Password: os.Getenv("REGISTRY_SECRET"),
		Register: true,
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	payments.Codec = reg.Codec(payments.Codec)

	m, err := payments.Encode(ctx, Payment{Cents: 21})
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Printf("% x\n", m.Body)

	{ // A later release widens one field and adds another.
		type Payment struct {
			Cents    int64  `avro:"cents"`
			Currency string `avro:"currency,default=EUR"`
		}
		payments := broker.Topic[Payment]{Name: "payments", Codec: reg.Codec(avro.Must(avro.For[Payment]("shop")))}
		fmt.Println(payments.Decode(ctx, m))
	}
	// Output:
	// 00 00 00 00 01 2a
	// {21 EUR} <nil>
}
