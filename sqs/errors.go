package sqs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/ferry/ferry/broker/driver"
)

// The SDK's retries report only the last attempt, which would hide that an
// earlier one may have been stored, or when a lease began.
func sqsOnce(o *sqs.Options) { o.Retryer = aws.NopRetryer{} }
func snsOnce(o *sns.Options) { o.Retryer = aws.NopRetryer{} }

// code returns AWS's name for an error, without the prefix and suffix that vary by protocol.
func code(err error) string {
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		return ""
	}
	return strings.TrimSuffix(strings.TrimPrefix(api.ErrorCode(), "AWS.SimpleQueueService."), "Exception")
}

func missing(err error) bool {
	c := code(err)
	return c == "NonExistentQueue" || c == "QueueDoesNotExist" || c == "NotFound"
}

func denied(err error) bool {
	c := code(err)
	return c == "AccessDenied" || c == "AuthorizationError"
}

func badCredentials(err error) bool {
	switch code(err) {
	case "InvalidClientTokenId", "UnrecognizedClient", "SignatureDoesNotMatch", "InvalidSignature", "IncompleteSignature",
		"ExpiredToken", "InvalidSecurity", "MissingAuthenticationToken":
		return true
	}
	return false
}

func throttled(err error) bool {
	c := code(err)
	return strings.Contains(c, "Throttl") || c == "OverLimit" || status(err) == http.StatusTooManyRequests
}

func status(err error) int {
	if r, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && r.Response != nil && r.Response.Response != nil {
		return r.Response.StatusCode
	}
	return 0
}

// refused reports whether AWS turned down a request or entry for a reason that
// will not pass by itself.
func refused(err error) bool {
	if throttled(err) {
		return false
	}
	if entry, ok := errors.AsType[*smithy.GenericAPIError](err); ok && status(err) == 0 {
		return entry.Fault == smithy.FaultClient
	}
	return status(err)/100 == 4 && status(err) != http.StatusRequestTimeout
}

func neverSent(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "dial"
}

// entryError is the failure of one entry in a batch that was answered with 200.
func entryError(code, message *string, senderFault bool) error {
	err := &smithy.GenericAPIError{Code: aws.ToString(code), Message: aws.ToString(message), Fault: smithy.FaultServer}
	if senderFault {
		err.Fault = smithy.FaultClient
	}
	return err
}

// credentialError keeps AWS's message out of logs: it can quote the signed
// headers, session token included.
type credentialError struct{ cause error }

func (e credentialError) Unwrap() error { return e.cause }
func (e credentialError) Error() string {
	return "AWS refused the credentials (" + code(e.cause) + "): check the access key, its expiry, the region and the clock"
}

func redact(err error) error {
	if badCredentials(err) {
		return credentialError{err}
	}
	return err
}

// setupError gives a kind to the failure of a call that stores no message.
func setupError(doing string, err error) error {
	switch {
	case missing(err):
		return driver.Errorf(driver.ErrNotFound, "%s: %w", doing, err)
	case refused(err):
		return fmt.Errorf("%s: %w", doing, redact(err))
	}
	return driver.Errorf(driver.ErrUnavailable, "%s: check the region, endpoint and network: %w", doing, err)
}

// pause backs off after the given number of failures, and reports whether ctx is still live.
func pause(ctx context.Context, failures int) bool {
	d := 50 * time.Millisecond << min(failures, 5)
	return sleep(ctx, d/2+rand.N(d/2))
}

func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
