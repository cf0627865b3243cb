package inbox_test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/inbox"
	"github.com/ferry/ferry/testkit"
)

// The copy that a consumer discards must use up neither the ID nor the IdempotencyKey of the one that it takes.
func TestAnEventInTwoVersionsTakesEffectOnce(t *testing.T) {
	t.Parallel()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	db, err := sql.Open("sqlite3", "file:"+t.TempDir()+"/db?_pragma=busy_timeout(30000)&_pragma=synchronous(off)")
	must(err)
	t.Cleanup(func() { db.Close() })
	in, err := inbox.New(db, inbox.Config{Dialect: inbox.SQLite})
	must(err)
	must(in.Migrate(t.Context()))
	_, err = db.Exec("CREATE TABLE effects (what text)")
	must(err)

	v1 := broker.Topic[string]{Name: "t", Type: "paid", Version: "1", Key: func(string) string { return "k" }}
	v2, bus := v1, testkit.New(t)
	v2.Version = "2"
	for group, topic := range map[string]broker.Topic[string]{"old": v1, "new": v2} {
		bus.Handle(broker.Subscription{Topic: "t", Group: group, Middleware: []broker.Middleware{in.Middleware()}},
			topic.Handler(func(ctx context.Context, s string) error {
				_, err := inbox.Tx(ctx).ExecContext(ctx, "INSERT INTO effects VALUES (?)", group+":"+s)
				return err
			}))
	}
	for range 2 {
		must(broker.PublishBoth(t.Context(), bus, v1, "a1", v2, "a2", broker.WithID("a")))
		must(broker.PublishBoth(t.Context(), bus, v1, "b1", v2, "b2", broker.WithIdempotencyKey("b")))
	}
	bus.WaitIdle()
	var got string
	must(db.QueryRow("SELECT group_concat(what, ' ' ORDER BY what) FROM effects").Scan(&got))
	if want := "new:a2 new:b2 old:a1 old:b1"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
