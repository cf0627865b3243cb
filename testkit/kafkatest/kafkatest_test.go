package kafkatest_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/ferry/ferry/testkit/kafkatest"
)

func TestRestartKeepsPortsAndData(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	s := kafkatest.Start(t, kfake.NumBrokers(2), kfake.SeedTopics(1, "orders"))
	seeds := strings.Split(strings.TrimPrefix(s.URL(), "kafka://"), ",")
	if len(seeds) != 2 {
		t.Fatalf("URL = %s, want two brokers", s.URL())
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(seeds...))
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	if err := client.ProduceSync(ctx, &kgo.Record{Topic: "orders", Value: []byte("kept")}).FirstErr(); err != nil {
		t.Fatal(err)
	}

	s.Stop()
	if client.Ping(ctx) == nil {
		t.Fatal("a stopped cluster answered")
	}
	if err := s.Restart(); err != nil {
		t.Fatal(err)
	}

	client.AddConsumeTopics("orders")
	fetches := client.PollFetches(ctx)
	if got := fetches.Records(); len(got) != 1 || string(got[0].Value) != "kept" {
		t.Fatalf("read %v after the restart (error: %v)", got, fetches.Err())
	}
}
