package oteladmin_test

import (
	"context"
	"fmt"
	"log"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/admin"
	"github.com/ferry/ferry/broker/admin/oteladmin"
	_ "github.com/ferry/ferry/broker/memory"
)

func ExampleRegister() {
	ctx := context.Background()
	bus, err := broker.Open(ctx, "mem://gauges", broker.Config{Source: "shop"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	client := admin.New(bus, admin.Config{})
	if _, err := client.Apply(ctx, &admin.Topology{Topics: []admin.Topic{{Name: "orders", Groups: []admin.Group{{Name: "billing"}}}}}); err != nil {
		fmt.Println(err)
	}
	if err := bus.Publish(ctx, "orders", &broker.Message{}, &broker.Message{}); err != nil {
		fmt.Println(err)
	}

	reader := sdkmetric.NewManualReader() // in a service, an exporter
	if _, err := oteladmin.Register(client, oteladmin.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}); err != nil {
		fmt.Println(err)
	}
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		fmt.Println(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if gauge, ok := m.Data.(metricdata.Gauge[float64]); ok && m.Name == "ferry.group.backlog" {
			fmt.Println(m.Name, gauge.DataPoints[0].Value)
		}
	}
	// Output: ferry.group.backlog 2
}
