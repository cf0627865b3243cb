// Command chaos checks Ferry's guarantees under faults, on servers of its own.
// It is behind make chaos; docs/guarantees.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/ferry/ferry/internal/chaos"
	_ "github.com/ferry/ferry/nats"
	_ "github.com/ferry/ferry/pulsar"
	_ "github.com/ferry/ferry/rabbit"
	_ "github.com/ferry/ferry/redis"
	_ "github.com/ferry/ferry/sqs"
)

func main() {
	chaos.Work()
	cfg := chaos.Config{Progress: os.Stderr}
	targets := flag.String("targets", strings.Join(chaos.Targets(), ","), "what to run, one after another")
	keep := flag.Bool("keep", false, "keep the history and logs of a run that passes, as those of a failed one are")
	flag.Uint64Var(&cfg.Seed, "seed", 1, "picks the faults, their victims and their lengths")
	flag.IntVar(&cfg.Messages, "messages", 0, "the least number to have confirmed (default 500000, or 20000 on sqs)")
	flag.IntVar(&cfg.Faults, "faults", 0, "how many to inject (default 50)")
	flag.BoolVar(&cfg.Single, "single", false, "run one node instead of a cluster")
	flag.DurationVar(&cfg.Lease, "lease", 0, "how long a silent process keeps its work (default 3s)")
	flag.DurationVar(&cfg.Patience, "patience", 0, "how long to wait without progress (default 2m)")
	flag.Func("only", "the kinds of fault to draw from, separated by commas", func(list string) error {
		cfg.Only = strings.Split(list, ",")
		return nil
	})
	flag.Func("server-config", "a line for the broker's configuration file; may be repeated", func(line string) error {
		cfg.ServerConfig = append(cfg.ServerConfig, line)
		return nil
	})
	if flag.Parse(); flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "chaos takes only flags: name brokers with -targets")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	var failed error
	for cfg.Target = range strings.SplitSeq(*targets, ",") {
		if ctx.Err() == nil {
			failed = errors.Join(failed, run(ctx, cfg, *keep))
		}
	}
	if stop(); failed != nil {
		fmt.Fprintln(os.Stderr, failed)
		os.Exit(1)
	}
}

func run(ctx context.Context, cfg chaos.Config, keep bool) (err error) {
	if cfg.Dir, err = os.MkdirTemp("", "ferry-chaos-"); err != nil {
		return err
	}
	result, err := chaos.Run(ctx, cfg)
	if err != nil {
		return errors.Join(err, os.RemoveAll(cfg.Dir))
	}
	fmt.Println(result)
	switch {
	case !result.Passed():
		return fmt.Errorf("%s failed; its history and logs are in %s", cfg.Target, cfg.Dir)
	case keep:
		fmt.Println("its history and logs are in", cfg.Dir)
		return nil
	}
	return os.RemoveAll(cfg.Dir)
}
