package main

import (
	"bufio"
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

//go:embed sample.jsonl
var sample string

const maxLine = 64 << 10

// openInput picks the named file, standard input or the sample.
func openInput(path string, stdin *os.File) (input io.ReadCloser, name string, err error) {
	switch path {
	case "-":
		return stdin, "standard input", nil
	case "":
		if r := bufio.NewReader(stdin); isPiped(stdin, r) {
			return io.NopCloser(r), "standard input", nil
		}
		return io.NopCloser(strings.NewReader(sample)), "the bundled sample (name a file, or - for standard input)", nil
	}
	input, err = os.Open(path)
	return input, path, err
}

// isPiped reports whether input is waiting. Scripts often leave a silent pipe open, so it waits only a moment.
func isPiped(stdin *os.File, r *bufio.Reader) bool {
	if info, err := stdin.Stat(); err != nil || info.Mode()&os.ModeCharDevice != 0 {
		return false
	}
	ready := make(chan bool, 1)
	go func() {
		_, err := r.Peek(1)
		ready <- err == nil
	}()
	select {
	case ok := <-ready:
		return ok
	case <-time.After(time.Second):
		return false
	}
}

// interruptible ends a read when the context does, which a terminal's or a pipe's
// own read would not. Its goroutine may be left in that read until the process exits.
func interruptible(ctx context.Context, input io.Reader) io.Reader {
	r, w := io.Pipe()
	stop := context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })
	go func() {
		defer stop()
		_, err := io.Copy(w, input)
		w.CloseWithError(err)
	}()
	return r
}

// A line is one order of the input, or why it is not one.
type line struct {
	number    int
	order     Order
	malformed error
}

// readOrders yields each line that is not blank. Its error means that the input itself cannot be read.
func readOrders(input io.Reader) iter.Seq2[line, error] {
	return func(yield func(line, error) bool) {
		r := bufio.NewReaderSize(input, maxLine)
		if mark, _ := r.Peek(2); string(mark) == "\xff\xfe" || string(mark) == "\xfe\xff" {
			yield(line{}, errors.New("the input is UTF-16: save it as UTF-8"))
			return
		}
		for number := 1; ; number++ {
			l := line{number: number}
			text, err := r.ReadSlice('\n')
			for errors.Is(err, bufio.ErrBufferFull) {
				l.malformed = fmt.Errorf("it is longer than %d bytes", maxLine)
				_, err = r.ReadSlice('\n')
			}
			if err != nil && !errors.Is(err, io.EOF) {
				yield(l, err)
				return
			}
			if l.malformed == nil {
				if text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\uFEFF"))); len(text) > 0 {
					l.order, l.malformed = parseOrder(text)
				}
			}
			if blank := len(text) == 0; (!blank && !yield(l, nil)) || err != nil {
				return
			}
		}
	}
}

func parseOrder(text []byte) (Order, error) {
	if !utf8.Valid(text) {
		return Order{}, errors.New("it is not UTF-8: save the file as UTF-8")
	}
	var read struct {
		Order
		Cents json.RawMessage `json:"cents"`
	}
	err := json.Unmarshal(text, &read)
	o := read.Order
	o.Cents = wholeNumber(read.Cents)
	wrong, _ := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case text[0] == '[':
		return o, errors.New("it starts a JSON array: put each order on a line of its own, as jq -c '.[]' does")
	case wrong != nil && wrong.Field != "":
		return o, fmt.Errorf("%q is not a string", strings.TrimPrefix(wrong.Field, "Order."))
	case err != nil && bytes.ContainsRune(text, '\r'):
		return o, errors.New("its lines end in CR alone: save the file with LF or CRLF")
	case err != nil:
		return o, fmt.Errorf("it is not one JSON object: %w", err)
	case o.ID == "" || o.Account == "":
		return o, errors.New(`it needs an "id" and an "account"`)
	case strings.ContainsRune(o.ID+o.Account, 0):
		return o, errors.New(`its "id" or "account" has a NUL character, which not every database can store`)
	case o.Cents <= 0 || o.Cents > maxCents:
		return o, fmt.Errorf(`it needs "cents", a whole number from 1 to %d`, int64(maxCents))
	}
	return o, nil
}

// wholeNumber reads 1250, 1250.0 or "1250", as exporters write them, and gives 0 for
// anything else. That includes 1.000, which may mean a thousand.
func wholeNumber(value json.RawMessage) int64 {
	digits, fraction, _ := strings.Cut(strings.Trim(string(value), `"`), ".")
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || (fraction != "" && fraction != "0" && fraction != "00") {
		return 0
	}
	return n
}
