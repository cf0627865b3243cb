package driver

import "context"

// Output is a record for a topic that Driver.Topic has opened, and whose Sender has checked it.
type Output struct {
	Topic  string
	Record Record
}

// Transactor is a Driver that can publish atomically.
type Transactor interface {
	// Transact stores all of the outputs, in order, or none. Its error is as for
	// one record of Send. The context has a deadline.
	Transact(ctx context.Context, outputs []Output) error
}

// Stager is a Group that can store a delivery's outputs and its acknowledgement as one.
type Stager interface {
	// Stages reports whether the group's options asked for that. It never changes.
	Stages() bool

	// Stage keeps outputs until the receipt is acknowledged, which the engine does
	// next unless the lane ends. They are stored if and only if that acknowledgement
	// is, and a member that has lost the lane can store neither. Stage may wait for room.
	Stage(ctx context.Context, receipt Receipt, outputs []Output) error
}
