package main

import (
	"database/sql"
	"path/filepath"
	"testing"

	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/ferry/ferry/outbox"
	"github.com/ferry/ferry/testkit"
)

func newTestShop(t *testing.T) *shop {
	db, err := sql.Open("sqlite3", filepath.Join(t.TempDir(), "shop.db"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { db.Close() })
	db.SetMaxOpenConns(1) // SQLite has one writer
	s, err := newShop(t.Context(), db, outbox.SQLite)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestGoodOrdersAreBooked(t *testing.T) {
	s := newTestShop(t)
	bus := testkit.New(t)
	bus.Handle(s.ledger, orders.Handler(book))
	bus.Relay(s.outbox)

	for _, o := range []Order{{"o-1", "acme", 1250}, {"o-2", "zenith", -1}, {"o-3", "acme", 50}} {
		if err := s.place(t.Context(), o); err != nil {
			t.Fatal(err)
		}
	}

	bus.AssertDeadLettered(errNotPositive) // waits for the relay and the handlers
	var cents int64
	if err := s.db.QueryRow("SELECT SUM(cents) FROM service_ledger").Scan(&cents); err != nil || cents != 1300 {
		t.Errorf("booked %d cents, want 1300: %v", cents, err)
	}
}
