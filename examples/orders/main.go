// Command orders publishes orders to two groups, billing and analytics, and
// prints what became of them.
//
//	go run ./examples/orders [-url URL] [FILE | -]
//
// Each line of input is an order such as
//
//	{"id": "o-1", "account": "acct-1", "cents": 1250}
//
// An order with "card": "flaky" fails twice in billing and then succeeds; one
// with "card": "declined" is dead-lettered there. A repeated id is dropped.
// Without input it runs a bundled sample, and without -url an embedded JetStream server.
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
	if *url == "" {
		server, err := natstest.New()
		if err != nil {
			return err
		}
		defer server.Close()
		*url = server.URL()
	}
	s := newShop(*topic, stderr)
	if err = s.trade(ctx, *url, input); s.tally.lines > 0 || err == nil {
		s.tally.print(stdout, name)
	}
	return err
}
