// Command orders takes orders along the whole path: a table and an outbox in the
// shop's database, a broker, and for each of two groups, billing and analytics, an
// inbox and a ledger. It then prints what became of them.
//
//	go run ./examples/orders [-url URL] [-db URL] [FILE | -]
//
// Each line of input is an order such as
//
//	{"id": "o-1", "account": "acct-1", "cents": 1250}
//
// An order with "card": "flaky" fails twice in billing and then succeeds; one
// with "card": "declined" is dead-lettered there, which parks its account until the
// program discards it. A repeated id is dropped. Without input it runs a bundled
// sample, without -url an embedded JetStream server, and without -db embedded SQLite.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/ferry/ferry/testkit/natstest"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdin *os.File, stdout, stderr io.Writer) error {
	flags := flag.NewFlagSet("orders", flag.ContinueOnError)
	flags.SetOutput(stderr)
	url := flags.String("url", "", "the broker, such as kafka://localhost:9092 (default: an embedded JetStream server)")
	database := flags.String("db", "", "a postgres:// or mysql:// URL, where tables named ferry_example_* are created (default: embedded SQLite)")
	topic := flags.String("topic", "ferry-example-orders", "the topic, which is created if it is missing")
	flags.Usage = func() {
		fmt.Fprintln(stderr, "usage: orders [flags] [FILE | -]\n\n"+
			`Reads lines such as {"id": "o-1", "account": "acct-1", "cents": 1250}, or a bundled sample.`)
		flags.PrintDefaults()
	}
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 1 {
		return errors.New("name one file, after the flags")
	}
	input, name, err := openInput(flags.Arg(0), stdin)
	if err != nil {
		return err
	}
	defer input.Close()
	db, err := openDatabases(ctx, *database)
	if err != nil {
		return err
	}
	defer db.close()
	if *url == "" {
		server, err := natstest.New()
		if err != nil {
			return err
		}
		defer server.Close()
		*url = server.URL()
	}
	t := newTrade(db, *topic, stderr)
	if err = t.conduct(ctx, *url, input); t.tally.lines > 0 || err == nil {
		t.tally.print(stdout, name)
	}
	return err
}
