package oteloutbox_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/ferry/ferry/outbox"
	"github.com/ferry/ferry/outbox/oteloutbox"
)

// lagging stands for an *outbox.Outbox.
type lagging struct{}

func (lagging) Backlog(context.Context) (outbox.Backlog, error) {
	return outbox.Backlog{Pending: 7, OldestAge: 90 * time.Second}, nil
}

func ExampleRegister() {
	reader := metric.NewManualReader() // a service has an exporter here
	otel.SetMeterProvider(metric.NewMeterProvider(metric.WithReader(reader)))
	var ob lagging

	registration, err := oteloutbox.Register(ob, oteloutbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = registration.Unregister() }()

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(context.Background(), &collected); err != nil {
		log.Fatal(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if age, ok := m.Data.(metricdata.Gauge[float64]); ok {
			fmt.Println(m.Name, age.DataPoints[0].Value)
		}
	}
	// Output: ferry.outbox.oldest.age 90
}
