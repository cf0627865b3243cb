package conformance

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/driver"
)

// RunTables proves a driver.Tabler. Each call of open connects to the same broker.
func RunTables(t *testing.T, open func(*testing.T) driver.Driver) {
	t.Helper()
	for name, run := range map[string]func(tableCase){
		"LatestValueOfAnyKey": latestValueOfAnyKey, "Watch": watchTable, "Bound": tableBound,
		"BadValueFailsItsKeyAlone": badValueFailsItsKeyAlone, "CaughtUpUnderWrites": caughtUpUnderWrites,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			defer cancel()
			run(tableCase{&env{T: t, topic: unique("t") + ".latest"}, ctx, open})
		})
	}
}

type tableCase struct {
	*env
	ctx  context.Context
	open func(*testing.T) driver.Driver
}

func openTable[T any](c tableCase, codec broker.Codec, cfg broker.TableConfig) *broker.Table[T] {
	c.Helper()
	bus, err := broker.New(c.open(c.T), broker.Config{Source: "conformance", Provision: true, Logger: slog.New(slog.DiscardHandler)})
	c.must(err)
	c.Cleanup(func() { c.must(bus.Close()) })
	table, err := broker.OpenTable(c.ctx, bus, broker.Topic[T]{Name: c.topic, Codec: codec}, cfg)
	c.must(err)
	c.Cleanup(func() { c.must(table.Close()) })
	return table
}

func (c tableCase) table(cfg broker.TableConfig) *broker.Table[string] {
	c.Helper()
	return openTable[string](c, textCodec{}, cfg)
}

// textCodec makes a nil body of an empty string, as some codecs do of a zero value.
type textCodec struct{}

func (textCodec) Encode(_ context.Context, _ string, v any, m *broker.Message) error {
	m.Body = append([]byte(nil), v.(string)...)
	return nil
}

func (textCodec) Decode(_ context.Context, _ string, m *broker.Message, v any) error {
	*v.(*string) = string(m.Body)
	return nil
}

func (c tableCase) expect(table *broker.Table[string], want string) {
	c.Helper()
	var got []string
	for e, err := range table.All(c.ctx) {
		c.must(err)
		got = append(got, e.Key+"="+e.Value)
	}
	if got := strings.Join(got, "|"); got != want {
		c.Fatalf("the table holds %q, want %q", got, want)
	}
}

func latestValueOfAnyKey(c tableCase) {
	early := c.table(broker.TableConfig{})
	c.expect(early, "")
	writer := c.table(broker.TableConfig{WriteOnly: true})
	for _, kv := range [][2]string{{"a", "1"}, {"gone", "1"}, {"a", "2"}, {"empty", ""}, {"b *.>\xff", "3"}, {"ferry1=YQ", "4"}} {
		c.must(writer.Put(c.ctx, kv[0], kv[1]))
	}
	c.must(writer.Delete(c.ctx, "gone"))
	const want = "a=2|b *.>\xff=3|empty=|ferry1=YQ=4"
	c.must(early.CatchUp(c.ctx))
	c.expect(early, want)
	c.expect(c.table(broker.TableConfig{}), want)
	c.must(early.Err())

	if v, found, err := early.Get(c.ctx, "gone"); found || err != nil {
		c.Errorf("a deleted key gave %q, %v, %v", v, found, err)
	}
	if err := writer.Put(c.ctx, "", "1"); !errors.Is(err, broker.ErrRejected) {
		c.Errorf("an empty key gave %v, want ErrRejected", err)
	}
	if _, _, err := writer.Get(c.ctx, "a"); err == nil || !strings.Contains(err.Error(), "WriteOnly") {
		c.Errorf("reading a WriteOnly table gave %v", err)
	}
}

func watchTable(c tableCase) {
	table := c.table(broker.TableConfig{})
	c.must(table.Put(c.ctx, "a", "1"))
	c.must(table.CatchUp(c.ctx))
	next, stop := iter.Pull2(table.Watch(c.ctx))
	defer stop()
	expect := func(want broker.Entry[string]) {
		c.Helper()
		if got, err, _ := next(); got != want || err != nil {
			c.Fatalf("Watch gave %+v, %v, want %+v", got, err, want)
		}
	}
	expect(broker.Entry[string]{Key: "a", Value: "1"})
	for i := range 3 {
		c.must(table.Put(c.ctx, "b", fmt.Sprint(i)))
	}
	c.must(table.CatchUp(c.ctx))
	expect(broker.Entry[string]{Key: "b", Value: "2"})
	c.must(table.Delete(c.ctx, "a"))
	expect(broker.Entry[string]{Key: "a", Deleted: true})
	c.must(table.Close())
	if _, err, _ := next(); !errors.Is(err, broker.ErrClosed) {
		c.Errorf("after Close, Watch gave %v", err)
	}
}

func tableBound(c tableCase) {
	table, value := c.table(broker.TableConfig{MaxBytes: 25_000}), strings.Repeat("x", 10_000)
	for _, key := range []string{"a", "a", "a", "b"} {
		c.must(table.Put(c.ctx, key, value))
	}
	c.must(table.Delete(c.ctx, "a"))
	c.must(table.CatchUp(c.ctx)) // keys have no order among them
	c.must(table.Put(c.ctx, "c", value))
	c.must(table.CatchUp(c.ctx))
	c.must(table.Put(c.ctx, "d", value))
	caughtUp := table.CatchUp(c.ctx)
	_, _, got := table.Get(c.ctx, "b")
	for _, err := range []error{caughtUp, got, table.Err()} {
		if !errors.Is(err, broker.ErrTooLarge) {
			c.Errorf("a table beyond its bound gave %v, want ErrTooLarge", err)
		}
	}
}

func badValueFailsItsKeyAlone(c tableCase) {
	writer := c.table(broker.TableConfig{WriteOnly: true})
	c.must(writer.Put(c.ctx, "bad", "{"))
	c.must(writer.Put(c.ctx, "good", "7"))
	numbers := openTable[int](c, nil, broker.TableConfig{})
	if _, found, err := numbers.Get(c.ctx, "bad"); !found || !broker.IsPermanent(err) {
		c.Errorf("the bad value gave %v, %v", found, err)
	}
	if v, _, err := numbers.Get(c.ctx, "good"); v != 7 || err != nil {
		c.Errorf("the good value gave %v, %v", v, err)
	}
}

// caughtUpUnderWrites replaces records while readers load, which must hide no key from them.
func caughtUpUnderWrites(c tableCase) {
	const keys = 16
	writer := c.table(broker.TableConfig{WriteOnly: true})
	var first, writers sync.WaitGroup
	writing, stop := context.WithCancel(c.ctx)
	defer writers.Wait()
	defer stop()
	for i := range keys {
		first.Add(1)
		writers.Go(func() {
			err := writer.Put(c.ctx, fmt.Sprint(i), "first")
			first.Done()
			for n := 0; n < 100 && err == nil && writing.Err() == nil; n++ {
				err = writer.Put(c.ctx, fmt.Sprint(i), "again")
			}
			if err != nil {
				c.Error(err)
			}
		})
	}
	first.Wait()
	for range 3 {
		reader := c.table(broker.TableConfig{})
		for i := range keys {
			if _, found, err := reader.Get(c.ctx, fmt.Sprint(i)); !found || err != nil {
				c.Fatalf("key %d, which was never deleted, gave %v, %v", i, found, err)
			}
		}
	}
}
