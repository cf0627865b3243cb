package testkit_test

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"testing"
	"time"

	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/outbox"
	"github.com/ferry/ferry/testkit"
)

func TestWaitIdleFollowsChainsThroughAnOutbox(t *testing.T) {
	t.Parallel()
	db, err := sql.Open("sqlite3", "file:"+filepath.Join(t.TempDir(), "db")+"?_pragma=synchronous(off)")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { db.Close() })
	db.SetMaxOpenConns(1)
	ob, obErr := outbox.New(db, outbox.Config{Dialect: outbox.SQLite, Source: "test"})
	in, inErr := inbox.New(db, inbox.Config{Dialect: inbox.SQLite})
	if err := errors.Join(obErr, inErr); err != nil {
		t.Fatal(err)
	}
	hops := broker.Topic[int]{Name: "hops"}
	if err := errors.Join(ob.Migrate(t.Context()), in.Migrate(t.Context()),
		hops.Publish(t.Context(), ob.In(db), 1),
		hops.Publish(t.Context(), ob.In(db), -1, broker.WithDeliverAt(time.Now().Add(time.Hour))),
	); err != nil {
		t.Fatal(err)
	}

	bus := testkit.New(t)
	bus.Handle(broker.Subscription{Topic: hops.Name, Group: "g", Middleware: []broker.Middleware{in.Middleware()}},
		hops.Handler(func(ctx context.Context, n int) error {
			if n == 20 {
				return nil
			}
			return hops.Publish(ctx, ob.In(inbox.Tx(ctx)), n+1)
		}))
	bus.Relay(ob)
	if got := testkit.Values(bus, hops); len(got) != 20 || got[19] != 20 {
		t.Errorf("got %v, want 1 to 20 and not the scheduled message", got)
	}
}
