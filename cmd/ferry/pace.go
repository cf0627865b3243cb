package main

import (
	"fmt"
	"math"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/ferry/ferry/broker/admin"
)

func addRunFlags(cmd *cobra.Command, run *admin.Run) {
	cmd.Flags().BoolVar(&run.DryRun, "dry-run", false, "only say what would be done")
	cmd.Flags().Float64Var(&run.Rate, "rate", 0, "the most messages a second (default no limit)")
}

func checkRun(run admin.Run) error {
	if run.Rate < 0 || math.IsNaN(run.Rate) {
		return usagef("--rate must be a positive number of messages a second")
	}
	return nil
}

// tracking shows the progress of a redrive, purge or replay while it runs.
func tracking[T any](a *app, run admin.Run, verb string, call func(admin.Run) (T, error)) (T, error) {
	var latest atomic.Pointer[admin.Progress]
	latest.Store(new(admin.Progress))
	run.Progress = func(p admin.Progress) { latest.Store(&p) }
	defer a.stderr.progress(func() string {
		p := latest.Load()
		status := "Read " + number(p.Read)
		if p.Total.Known {
			status += " of about " + number(p.Total.Value)
		}
		switch {
		case p.Ordering:
			return status + ", to put each key in order"
		case run.DryRun:
			return status
		}
		return fmt.Sprintf("%s, %s %s", status, verb, number(p.Done))
	})()
	return call(run)
}
