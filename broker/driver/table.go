package driver

import "context"

// Tabler is a Driver whose broker can keep the last record of each key.
type Tabler interface {
	// Table opens such a log. One that is missing and may not be created is
	// ErrNotFound, and one that would not keep its keys is ErrUnsupported.
	Table(ctx context.Context, spec TopicSpec) (Table, error)
}

// Table is a log of keyed records. A record sent with a nil Body deletes its key.
type Table interface {
	Sender

	// Follow starts a reader at the beginning, outside any group. The context
	// covers only the starting.
	Follow(ctx context.Context) (TableReader, error)
}

// TableReader is one pass over a table's log. Offsets ascend within a partition
// and may have gaps. Ends and Empty may overlap any method, and follow Close.
type TableReader interface {
	// Read waits for at least one record. A deletion has a nil Body, and any
	// other record has not. One without a Key only marks a position. The engine
	// keeps Headers and Body, and lets go of the slice before the next call.
	//
	// It fails if a record may have been missed or the broker has gone silent.
	// The engine then reads the table anew.
	Read(ctx context.Context) ([]Delivery, error)

	// Ends returns an offset for each partition that is above every record
	// confirmed before the call.
	Ends(ctx context.Context) (map[int]int64, error)

	// Empty reports whether the log certainly holds nothing for Read from one
	// offset up to another, which is excluded. It is asked when Read stops short of an end.
	Empty(ctx context.Context, partition int, from, to int64) (bool, error)

	// Close does not overlap Read.
	Close()
}
