package broker

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ferry/ferry/broker/internal/wire"
)

// Service declares a typed request and its reply once, for callers and
// responders alike.
type Service[Request, Reply any] struct {
	// Requests is an ordinary topic.
	Requests Topic[Request]
	// Replies is optional. Its Name is <requests>.replies by default, and is the
	// only place that a responder writes replies to. Its Key is not used.
	Replies Topic[Reply]
}

// replies fills in the reply topic's name, and checks both names.
func (s Service[Request, Reply]) replies() (Topic[Reply], error) {
	t := s.Replies
	t.Name, t.Key = cmp.Or(t.Name, s.Requests.Name+".replies"), nil
	if t.Name == s.Requests.Name {
		return t, errors.New("requests and replies cannot share a topic: leave Replies.Name empty, or choose another")
	}
	return t, cmp.Or(wire.CheckName("Requests.Name", s.Requests.Name), wire.CheckName("Replies.Name", t.Name))
}

func (s Service[Request, Reply]) wrap(err error) error {
	return fmt.Errorf("ferry: service %.200q: %w", s.Requests.Name, err)
}

// RemoteError is an error that came back in place of a reply. A responder that
// returns one gives it as its answer: the request is discarded, not retried.
type RemoteError struct {
	// Code is for callers to branch on. Those that start with "ferry." are Ferry's.
	Code    string `json:"code"`
	Message string `json:"message"`
}

// The codes of the remote errors that Ferry makes.
const (
	// CodeFailed means that the request failed for good, and was dead-lettered or discarded.
	CodeFailed = "ferry.failed"
	// CodeReplyRefused means that the request succeeded, but its reply could not be sent.
	CodeReplyRefused = "ferry.reply-refused"
)

func (e *RemoteError) Error() string {
	return fmt.Sprintf("the responder answered %q: %s", e.Code, e.Message)
}

// Is matches a RemoteError with the same Code, so that one can serve as a sentinel on both sides.
func (e *RemoteError) Is(target error) bool {
	other, ok := target.(*RemoteError)
	return ok && other != nil && other.Code == e.Code
}

// remoteErrorType is the Type of a reply that holds a RemoteError, as JSON.
const (
	remoteErrorType  = remoteErrorTypes + "1"
	remoteErrorTypes = "ferry.error.v"
)
