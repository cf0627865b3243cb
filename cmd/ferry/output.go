package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/ferry/ferry/broker/admin"
	"github.com/ferry/ferry/internal/view"
)

// versioned starts each JSON object that the command prints.
type versioned struct {
	Version int `json:"version"`
}

var v1 = versioned{admin.FormatVersion}

func (a *app) printJSON(v any) error { return outputError(view.WriteJSON(a.stdout, v)) }

// printf prints for people. Arguments that could hold a line break go through view.Line first.
func (a *app) printf(format string, args ...any) error {
	_, err := io.WriteString(a.stdout, view.Block(fmt.Sprintf(format, args...)))
	return outputError(err)
}

// report prints a command's one result, as JSON or as a sentence.
func (a *app) report(v any, format string, args ...any) error {
	if a.json {
		return a.printJSON(v)
	}
	return a.printf(format+"\n", args...)
}

// A table aligns rows, each of which stays on one line whatever its cells hold.
type table struct{ w *tabwriter.Writer }

func (a *app) table(headings ...string) table {
	t := table{tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		t.row(headings...)
	}
	return t
}

func (t table) row(cells ...string) {
	for i := range cells {
		cells[i] = cell(cells[i])
	}
	fmt.Fprintln(t.w, strings.Join(cells, "\t"))
}

func cell(s string) string { return cmp.Or(view.Line(s), "-") }

func (t table) flush() error { return outputError(t.w.Flush()) }

// number groups digits, as in 12,345.
func number[N int | int64](n N) string {
	s := strconv.FormatInt(int64(n), 10)
	for i := len(s) - 3; i > 0 && s[i-1] != '-'; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

// figure never passes off an unknown number as 0.
func figure[N int | int64](m admin.Maybe[N]) string {
	if !m.Known {
		return "unknown"
	}
	return number(m.Value)
}

// count gives "1 message" or "2 messages".
func count[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// age gives a duration in its two largest units.
func age(d time.Duration) string {
	switch s := int64(d.Round(time.Second).Seconds()); {
	case s < 60:
		return fmt.Sprintf("%ds", s)
	case s < 3600:
		return fmt.Sprintf("%dm%02ds", s/60, s%60)
	case s < 86400:
		return fmt.Sprintf("%dh%02dm", s/3600, s/60%60)
	default:
		return fmt.Sprintf("%dd%02dh", s/86400, s/3600%24)
	}
}

// moment gives a time in a form that --since and --until read.
func moment(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339)
}

// confirm asks the person at the terminal to type a word. A script must pass --yes.
func (a *app) confirm(ctx context.Context, question, word string) error {
	if !a.interactive {
		return usagef("%s There is no terminal to confirm on: pass --yes", question)
	}
	fmt.Fprintf(a.stderr, "%s\nType %q to go on: ", question, word)
	answer := make(chan string, 1)
	go func() { // nothing ends a terminal's read, so an interrupt leaves this to the process's exit
		line, _ := bufio.NewReader(a.stdin).ReadString('\n')
		answer <- strings.TrimSpace(line)
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case got := <-answer:
		if got != word {
			return errors.New("not confirmed, so nothing was changed")
		}
		return nil
	}
}
