package admininbox_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/admin"
	"github.com/ferry/ferry/broker/admin/admininbox"
	_ "github.com/ferry/ferry/broker/memory"
	"github.com/ferry/ferry/inbox"
)

func ExampleParking() {
	if err := listParkedKeys(context.Background()); err != nil {
		fmt.Println(err)
	}
	// Output: acct-1 true no such account
}

func listParkedKeys(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "ledger")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	db, err := sql.Open("sqlite3", filepath.Join(dir, "ledger.db"))
	if err != nil {
		return err
	}
	defer db.Close()
	in, err := inbox.New(db, inbox.Config{Dialect: inbox.SQLite})
	if err != nil {
		return err
	}
	if err := in.Migrate(ctx); err != nil {
		return err
	}
	bus, err := broker.Open(ctx, "mem://parking", broker.Config{Source: "shop", Provision: true})
	if err != nil {
		return err
	}
	defer bus.Close()
	running, stop := context.WithCancel(ctx)
	defer stop()
	billing := broker.Subscription{Topic: "orders", Group: "billing", Middleware: []broker.Middleware{in.Middleware()}}
	_, err = bus.Subscribe(ctx, billing, func(context.Context, *broker.Message) error {
		stop()
		return broker.Permanent(errors.New("no such account"))
	})
	if err = errors.Join(err, bus.Publish(ctx, "orders", &broker.Message{Key: "acct-1"}), bus.Run(running)); err != nil {
		return err
	}

	client := admin.New(bus, admin.Config{Parking: admininbox.Parking(in)})
	for l, err := range client.Letters(ctx, admin.Selection{Topic: "orders", Group: "billing"}) {
		if err != nil {
			return err
		}
		fmt.Println(l.Message.Key, l.Parked, l.Failure.Error)
	}
	return nil
}
