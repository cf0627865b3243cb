package asyncapi_test

import (
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"slices"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/codec/asyncapi"
)

type Order struct {
	Account string `json:"account"`
	Cents   int64  `json:"cents"`
}

var (
	orders   = broker.Topic[Order]{Name: "orders", Type: "order.placed", Version: "1"}
	invoices = broker.Topic[Order]{Name: "invoices", Type: "invoice.sent"}
	billing  = broker.Subscription{Topic: orders.Name, Group: "billing"}
)

func Example() {
	document, err := asyncapi.Generate(asyncapi.Config{Title: "Billing", Version: "1.4.0", Protocol: "kafka"},
		asyncapi.Receives(billing, orders),
		asyncapi.Sends(invoices),
	)
	if err != nil {
		log.Fatal(err)
	}
	var parsed struct {
		Operations map[string]struct{ Messages []map[string]string }
	}
	if err := json.Unmarshal(document, &parsed); err != nil {
		log.Fatal(err)
	}
	for _, id := range slices.Sorted(maps.Keys(parsed.Operations)) {
		fmt.Println(id, parsed.Operations[id].Messages[0]["$ref"])
	}
	// Output:
	// receive:orders:billing #/channels/orders/messages/order.placed.v1
	// send:invoices #/channels/invoices/messages/invoice.sent
}
