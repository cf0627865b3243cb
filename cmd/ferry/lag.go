package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ferry/ferry/broker/admin"
	"github.com/ferry/ferry/internal/view"
)

func (a *app) lagCommand() *cobra.Command {
	var (
		maxBacklog int64
		maxAge     durationFlag
	)
	cmd := &cobra.Command{
		Use: "lag [TOPIC [GROUP]]", Short: "Show each group's backlog, oldest message and dead letters",
		Args: names(0, 2), ValidArgsFunction: a.completeNames(2),
	}
	flags := cmd.Flags()
	flags.Int64Var(&maxBacklog, "max-backlog", 0, "exit with 3 if a backlog is larger than this, or unknown")
	flags.Var(&maxAge, "max-age", "exit with 3 if a message is older than this, or its age unknown")
	behind := func(l admin.Lag) bool {
		return flags.Changed("max-backlog") && (!l.Backlog.Known || l.Backlog.Value > maxBacklog) ||
			flags.Changed("max-age") && (!l.OldestAge.Known || l.OldestAge.Value > time.Duration(maxAge))
	}
	cmd.RunE = a.does(func(ctx context.Context, args []string) error {
		return a.withClient(ctx, func(c *admin.Client) error {
			lags, err := working(a, "Measuring", func() ([]admin.Lag, error) { return c.Lag(ctx, scopeOf(args)) })
			if err == nil {
				err = a.printLags(lags)
			}
			if err == nil && slices.ContainsFunc(lags, behind) {
				return errFindings
			}
			return err
		})
	})
	return cmd
}

func (a *app) printLags(lags []admin.Lag) error {
	if a.json || len(lags) == 0 {
		return a.report(struct {
			versioned
			Groups []admin.Lag `json:"groups"`
		}{v1, lags}, "There are no groups.")
	}
	headings := []string{"TOPIC", "GROUP", "BACKLOG", "OLDEST", "MEMBERS", "DEAD LETTERS"}
	if slices.ContainsFunc(lags, func(l admin.Lag) bool { return l.Owner != "" }) {
		headings = append(headings, "OWNER")
	}
	t := a.table(headings...)
	for _, l := range lags {
		backlog, oldest := figure(l.Backlog), "unknown"
		if l.Estimate && l.Backlog.Known {
			backlog = "~" + backlog
		}
		if l.OldestAge.Known {
			if oldest = age(l.OldestAge.Value); l.OldestAge.Value == 0 {
				oldest = ""
			}
		}
		t.row([]string{l.Topic, l.Group, backlog, oldest, figure(l.Members), figure(l.DeadLetters), l.Owner}[:len(headings)]...)
	}
	err := t.flush()
	for _, l := range lags {
		if l.Problem != "" {
			fmt.Fprintln(a.stderr, view.Line(subject(l.Topic, l.Group)+": "+l.Problem))
		}
	}
	return err
}

func subject(topic, group string) string {
	if group == "" {
		return cmp.Or(topic, "the broker")
	}
	return topic + " / " + group
}
