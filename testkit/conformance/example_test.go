package conformance_test

import (
	"testing"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/testkit/conformance"
)

func ExampleRun() {
	// In a _test.go file this is func TestConformance(t *testing.T).
	_ = func(t *testing.T) {
		conformance.Run(t, conformance.Harness{Open: func(t *testing.T) driver.Driver {
			d, err := memory.New(memory.Config{Name: "conformance"})
			if err != nil {
				t.Fatal(err)
			}
			return d
		}})
	}
}
