package engine

import (
	"slices"
	"strings"
	"testing"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/golden"
)

func TestStoredNote(t *testing.T) {
	named := &Message{Position: driver.Position{Partition: 3, Offset: 7, Ref: "r"}}
	named.Source, named.ID, named.Redrive, named.Body = "shop", "ключ", "run", []byte("not covered")
	nameless := &Message{Position: driver.Position{Offset: -1}}
	nameless.Body = []byte("covered")
	want := note{{id: identify(named), holders: 2, crashes: 1}, {id: identify(nameless), holders: 1}}

	golden.Check(t, "v1/note.txt", golden.New("note", "text", want.text(256)))
	text := golden.Read(t, "v1/note.txt")[0].Get("text")
	if got := parseNote(text); !slices.Equal(got, want) {
		t.Errorf("it reads as %v, want %v", got, want)
	}
	if got := parseNote(strings.Replace(text, "v1.", "v2.", 1)); got != nil {
		t.Errorf("a later note reads as %v", got)
	}
}
