package registry

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/sr"

	"github.com/ferry/ferry/broker"
)

const (
	// maxSchemaBytes bounds a schema with its references.
	maxSchemaBytes = 4 << 20
	// pause is how long a message waits before the registry is asked about it again.
	pause = time.Second
)

// nodes are a registry's addresses. Requests start with the one that last answered.
type nodes struct {
	clients []*sr.Client
	timeout time.Duration
	current atomic.Int64
}

// ask returns the first answer, which may be a refusal. If no node gives one, the error defers.
func (n *nodes) ask(ctx context.Context, request func(context.Context, *sr.Client) error) error {
	var err error
	first := int(n.current.Load())
	for i := 0; i < len(n.clients) && (i == 0 || ctx.Err() == nil); i++ {
		at := (first + i) % len(n.clients)
		attempt, cancel := context.WithTimeout(ctx, n.timeout)
		err = request(attempt, n.clients[at])
		cancel()
		if response, ok := errors.AsType[*sr.ResponseError](err); ok {
			err = statusError{response}
		}
		if err == nil || refused(err) {
			return err
		}
		n.current.CompareAndSwap(int64(at), int64((at+1)%len(n.clients)))
	}
	return unavailable(err)
}

func unavailable(err error) error {
	return broker.Defer(outage{err}, pause)
}

// outage matches broker.ErrUnavailable without blaming the broker in its text.
type outage struct{ error }

func (o outage) Error() string   { return "the schema registry is unavailable: " + o.error.Error() }
func (o outage) Unwrap() error   { return o.error }
func (outage) Is(err error) bool { return err == broker.ErrUnavailable }

// statusError bounds the text of a response, which may be a proxy's whole page.
type statusError struct{ *sr.ResponseError }

func (e statusError) Error() string {
	return fmt.Sprintf("HTTP %d, code %d: %.500q", e.StatusCode, e.ErrorCode, e.ResponseError.Error())
}

// refused reports whether the registry itself passed judgement on a schema. Anything
// else, such as a proxy's 404 or an expired credential, is no fault of the message.
func refused(err error) bool {
	return missing(err) || hasCode(err, sr.ErrIncompatibleSchema, sr.ErrInvalidSchema, sr.ErrInvalidSubject, sr.ErrSchemaTooLarge) ||
		hasCode(err, &sr.Error{Code: 40901}) // what newer registries give for an incompatible schema
}

func missing(err error) bool {
	return hasCode(err, sr.ErrSubjectNotFound, sr.ErrVersionNotFound, sr.ErrSchemaNotFound)
}

func hasCode(err error, codes ...*sr.Error) bool {
	e, responded := errors.AsType[statusError](err)
	if !responded || e.StatusCode != http.StatusNotFound && e.StatusCode != http.StatusConflict && e.StatusCode != http.StatusUnprocessableEntity {
		return false
	}
	for _, code := range codes {
		if e.ErrorCode == code.Code {
			return true
		}
	}
	return false
}

// bounded limits responses, which the client reads whole. Escaping can double a schema's size.
type bounded struct{ next http.RoundTripper }

func (b bounded) RoundTrip(req *http.Request) (*http.Response, error) {
	response, err := b.next.RoundTrip(req)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, 2*maxSchemaBytes)
	}
	return response, err
}
