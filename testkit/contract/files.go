package contract

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/ferry/ferry/broker"
)

const referencesSuffix = ".refs"

// load reads a schema and its references, whose file names are their own, escaped as in a URL's query.
func load(path string) (broker.Schema, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return broker.Schema{}, err
	}
	s := broker.Schema{Text: string(text)}
	entries, err := os.ReadDir(path + referencesSuffix)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		name, err := url.QueryUnescape(entry.Name())
		if err != nil {
			return s, fmt.Errorf("in %s: %w", path+referencesSuffix, err)
		}
		if text, err = os.ReadFile(filepath.Join(path+referencesSuffix, entry.Name())); err != nil {
			return s, err
		}
		s.References = append(s.References, broker.SchemaReference{Name: name, Text: string(text)})
	}
	return s, nil
}

func save(path string, s broker.Schema) error {
	dir := path + referencesSuffix
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	files := map[string]string{path: s.Text}
	for _, r := range s.References {
		name := url.QueryEscape(r.Name)
		if rest, hidden := strings.CutPrefix(name, "."); hidden {
			name = "%2E" + rest
		}
		files[filepath.Join(dir, name)] = r.Text
	}
	for file, text := range files {
		if err := os.MkdirAll(filepath.Dir(file), 0o777); err != nil {
			return err
		}
		if err := os.WriteFile(file, []byte(text), 0o666); err != nil {
			return err
		}
	}
	return nil
}
