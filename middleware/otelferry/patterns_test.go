package otelferry_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferry/ferry/broker"
)

func TestAnExpiredMessageIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.Handle(broker.Subscription{Topic: "t", Group: "g"}, func(context.Context, *broker.Message) error {
			t.Error("an expired message was handled")
			return nil
		})
		if err := r.Publish(t.Context(), "t", &broker.Message{DeliverAt: time.Now().Add(time.Hour), ExpiresAt: time.Now().Add(time.Minute)}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * time.Hour)
		if totals := r.totals(t); totals["ferry.message.steps expired"] != 1 {
			t.Errorf("the metrics are %v", totals)
		}
	})
}

func TestOneTraceFromRequestToReply(t *testing.T) {
	for _, failure := range []error{nil, &broker.RemoteError{Code: "no"}} {
		synctest.Test(t, func(t *testing.T) {
			r, echo := newRig(t), broker.Service[string, string]{Requests: broker.Topic[string]{Name: "t"}}
			_, err := echo.Serve(t.Context(), r.Bus.Bus, broker.Subscription{Group: "g"}, func(context.Context, string) (string, error) { return "", failure })
			client, clientErr := echo.Client(t.Context(), r.Bus.Bus)
			if err != nil || clientErr != nil {
				t.Fatal(err, clientErr)
			}
			ctx, request := r.traces.Tracer("test").Start(t.Context(), "request")
			if _, err := client.Call(ctx, ""); (err == nil) != (failure == nil) {
				t.Fatal(err)
			}
			request.End()
			synctest.Wait()
			want := []string{
				"process t > send t.replies (producer)", "request > send t (producer)", "root > request (internal)",
				"send t > process t (consumer)", "send t.replies > process t.replies (consumer)",
			}
			if got := r.tree(); failure == nil && !slices.Equal(got, want) {
				t.Errorf("the spans are\n%s", strings.Join(got, "\n"))
			}
			for _, span := range r.spans.Ended() {
				if span.SpanContext().TraceID() != request.SpanContext().TraceID() {
					t.Errorf("with the error %v, %q is in another trace", failure, span.Name())
				}
			}
		})
	}
}
