package middleware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"
)

// DirStore is a BlobStore in a directory that publishers and consumers all mount.
// It is safe for concurrent use, and needs no closing.
type DirStore struct{ dir string }

// NewDirStore uses a directory that exists. Blobs go in its subdirectory v1, which it
// creates; if that vanishes, as when a volume is unmounted, the store counts as down.
func NewDirStore(dir string) (*DirStore, error) {
	if dir == "" {
		return nil, errors.New("ferry: NewDirStore needs a directory")
	}
	blobs, err := filepath.Abs(filepath.Join(dir, "v1"))
	if err == nil {
		err = os.Mkdir(blobs, 0o770)
	}
	if info, statErr := os.Stat(blobs); statErr != nil || !info.IsDir() {
		return nil, fmt.Errorf("ferry: the blob store needs a directory that exists and can be written: %w", cmp.Or(err, statErr))
	}
	return &DirStore{blobs}, nil
}

// root keeps every access inside the directory, whatever links it holds.
func (s *DirStore) root() (*os.Root, error) {
	root, err := os.OpenRoot(s.dir)
	if err != nil {
		return nil, fmt.Errorf("the blob directory cannot be opened: %v", err) // it must not pass for a missing blob
	}
	return root, nil
}

// Put implements BlobStore. Nothing refers to a blob before Put returns, so it is written in place.
func (s *DirStore) Put(ctx context.Context, name string, body []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	root, err := s.root()
	if err != nil {
		return err
	}
	defer root.Close()
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = f.Write(body)
	if err = errors.Join(err, f.Sync(), f.Close(), syncDir(root)); err != nil {
		_ = root.Remove(name) // or Sweep will
	}
	return err
}

func syncDir(root *os.Root) error {
	if runtime.GOOS == "windows" { // which cannot
		return nil
	}
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// Open implements BlobStore. Anything but a regular file counts as missing.
func (s *DirStore) Open(_ context.Context, name string) (io.ReadCloser, error) {
	root, err := s.root()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	if info, err := root.Lstat(name); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fs.ErrNotExist
	}
	f, err := root.Open(name)
	if err != nil {
		return nil, err
	}
	return f, nil
}

// Sweep deletes the blobs written more than age ago, and counts them. It leaves other
// files alone. Any number of processes may sweep at once.
func (s *DirStore) Sweep(ctx context.Context, age time.Duration) (deleted int, err error) {
	if age < time.Second { // a number without its unit would delete everything
		return 0, fmt.Errorf("ferry: Sweep was given an age of %v: use a duration such as 30 * 24 * time.Hour", age)
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	for ctx.Err() == nil {
		entries, err := dir.ReadDir(256)
		if errors.Is(err, io.EOF) {
			return deleted, nil
		} else if err != nil {
			return deleted, err
		}
		for _, entry := range entries {
			info, err := entry.Info()
			if err == nil && isHex(entry.Name(), blobNameBytes) && info.Mode().IsRegular() && time.Since(info.ModTime()) > age {
				if err = os.Remove(filepath.Join(s.dir, entry.Name())); err == nil {
					deleted++
				}
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return deleted, err
			}
		}
	}
	return deleted, ctx.Err()
}
