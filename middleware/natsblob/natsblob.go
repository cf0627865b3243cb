// Package natsblob keeps the blobs of middleware.ClaimCheck in a JetStream Object
// Store. Expire them with the bucket's TTL.
package natsblob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/nats-io/nats.go/jetstream"
)

// Store is a middleware.BlobStore in one bucket.
type Store struct{ bucket jetstream.ObjectStore }

// New does no I/O. The caller keeps, and later closes, the bucket's connection.
func New(bucket jetstream.ObjectStore) (*Store, error) {
	if bucket == nil {
		return nil, errors.New("ferry: natsblob.New needs a bucket")
	}
	return &Store{bucket}, nil
}

// Put implements middleware.BlobStore.
func (s *Store) Put(ctx context.Context, name string, body []byte) error {
	_, err := s.bucket.PutBytes(ctx, name, body)
	return err
}

// Open implements middleware.BlobStore. A link counts as missing, since the client
// would follow it into another bucket.
func (s *Store) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	info, err := s.bucket.GetInfo(ctx, name)
	switch {
	case errors.Is(err, jetstream.ErrObjectNotFound):
		return nil, fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	case err != nil:
		return nil, err
	case info.Opts != nil && info.Opts.Link != nil:
		return nil, fs.ErrNotExist
	}
	ctx, cancel := context.WithCancel(ctx)
	object, err := s.bucket.Get(ctx, name)
	if err != nil {
		cancel()
		return nil, err
	}
	return blob{object, cancel}, nil
}

type blob struct {
	object jetstream.ObjectResult
	cancel context.CancelFunc
}

// Read leaves damage for the claim's checksum to find, since an error would pass for an outage.
func (b blob) Read(p []byte) (int, error) {
	n, err := b.object.Read(p)
	if errors.Is(err, jetstream.ErrDigestMismatch) {
		err = io.EOF
	}
	return n, err
}

// Close also ends the subscription of a blob that was not read to its end.
func (b blob) Close() error {
	defer b.cancel()
	return b.object.Close()
}
