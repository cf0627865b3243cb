package broker_test

import (
	"context"
	"fmt"

	"github.com/ferry/ferry/broker"
	_ "github.com/ferry/ferry/broker/memory"
)

func ExampleOpenTable() {
	if err := keepRates(context.Background()); err != nil {
		fmt.Println(err)
	}
	// Output:
	// 1.09 true
	// EUR 1.09 false
	// EUR 0 true
}

func keepRates(ctx context.Context) error {
	bus, err := broker.Open(ctx, "mem://rates", broker.Config{Source: "pricing", Provision: true})
	if err != nil {
		return err
	}
	defer bus.Close()

	rates, err := broker.OpenTable(ctx, bus, broker.Topic[float64]{Name: "rates"}, broker.TableConfig{})
	if err != nil {
		return err
	}
	defer rates.Close()
	if err := rates.Put(ctx, "EUR", 1.09); err != nil {
		return err
	}
	if err := rates.CatchUp(ctx); err != nil {
		return err
	}
	rate, found, err := rates.Get(ctx, "EUR")
	if err != nil {
		return err
	}
	fmt.Println(rate, found)

	for change, err := range rates.Watch(ctx) {
		if err != nil {
			return err
		}
		fmt.Println(change.Key, change.Value, change.Deleted)
		if change.Deleted {
			break
		}
		if err := rates.Delete(ctx, change.Key); err != nil {
			return err
		}
	}
	return nil
}
