package memory_test

import (
	"crypto/rand"
	"errors"
	"strings"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/testkit/conformance"
)

func TestTables(t *testing.T) {
	name := rand.Text()
	conformance.RunTables(t, func(t *testing.T) driver.Driver {
		d, err := memory.New(memory.Config{Name: name + t.Name()})
		if err != nil {
			t.Fatal(err)
		}
		return d
	})
}

func TestTableOutlastsRetentionAndIsCompacted(t *testing.T) {
	ctx, counts := t.Context(), broker.Topic[int]{Name: "counts", Key: func(int) string { return "published" }}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	bus, err := broker.Open(ctx, "mem://"+rand.Text()+"?retention_bytes=1000&max_bytes=20000", broker.Config{Source: "test", Provision: true})
	must(err)
	defer bus.Close()
	writer, err := broker.OpenTable(ctx, bus, counts, broker.TableConfig{WriteOnly: true})
	must(err)
	must(counts.Publish(ctx, bus, 7))
	for i := range 1000 {
		must(writer.Put(ctx, "busy", i))
	}
	reader, err := broker.OpenTable(ctx, bus, counts, broker.TableConfig{})
	must(err)
	for key, want := range map[string]int{"published": 7, "busy": 999} {
		if got, _, err := reader.Get(ctx, key); got != want || err != nil {
			t.Errorf("%s is %d, %v, want %d", key, got, err, want)
		}
	}
}

func TestTablesAreRefusedByName(t *testing.T) {
	like, err := memory.New(memory.Config{Like: "sqs"})
	if err != nil {
		t.Fatal(err)
	}
	for name, d := range map[string]driver.Driver{"sqs": like, "memory": struct{ driver.Driver }{like}} {
		bus, err := broker.New(d, broker.Config{Source: "test", Provision: true})
		if err != nil {
			t.Fatal(err)
		}
		defer bus.Close()
		_, err = broker.OpenTable(t.Context(), bus, broker.Topic[int]{Name: "counts"}, broker.TableConfig{})
		if !errors.Is(err, broker.ErrUnsupported) || !strings.Contains(err.Error(), name+" has no tables") {
			t.Errorf("on %s, OpenTable gave %v", name, err)
		}
	}
}
