package contract_test

import (
	"fmt"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/testkit/contract"
)

type Payment struct {
	ID    string `json:"id"`
	Cents int64  `json:"cents"`
}

var payments = broker.Topic[Payment]{Name: "payments"}

func TestPaymentsContract(t *testing.T) {
	contract.Check(t, payments, contract.Full, "testdata/payment.json")
}

func Example() {
	type Payment struct {
		ID    string  `json:"id"`
		Cents float64 `json:"cents"`
	}
	t := new(recorder) // in a test, its *testing.T
	contract.Check(t, broker.Topic[Payment]{Name: "payments"}, contract.Full, "testdata/payment.json")
	fmt.Println(t.failures)
	// Output:
	// contract: payments is not FULL compatible with testdata/payment.json:
	//	old readers of new messages: field "cents": the writer may send number, but the reader takes only integer
}
