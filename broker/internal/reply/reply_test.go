package reply

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"testing"
	"testing/synctest"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/broker/internal/wire"
)

func FuzzParseTicket(f *testing.F) {
	address := newAddress()
	for _, seed := range []string{"v1." + address + ".7", address + ".7", "v1." + address + ".07", "v1." + address[:12] + ".>" + address[14:] + ".7",
		"v1." + address[:12] + "*" + address[13:] + ".7", "v1." + address, "orders", ""} {
		f.Add(seed)
	}
	form := regexp.MustCompile(`^v1\.[a-z2-7]{26}\.(0|[1-9][0-9]*)$`)
	f.Fuzz(func(t *testing.T, text string) {
		ticket, ok := ParseTicket(text)
		if wellFormed := form.MatchString(text); ok && (!wellFormed || ticket.String() != text) || !ok && wellFormed && len(text) < 48 {
			t.Errorf("%q gives %+v, %v", text, ticket, ok)
		}
	})
}

// A listener is a Replier that only listens.
type listener struct {
	driver.Replier
	listen func(context.Context, driver.Mailbox) error
}

func (l listener) Listen(ctx context.Context, m driver.Mailbox) error { return l.listen(ctx, m) }

func start(listen func(context.Context, driver.Mailbox) error) *Mailbox {
	return Listen(listener{listen: listen}, driver.TopicSpec{Name: "r"}, wire.NewLayout(driver.Binding{}), slog.New(slog.DiscardHandler))
}

func TestLateRepeatedAndStrayRepliesLeaveNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := start(func(ctx context.Context, box driver.Mailbox) error {
			box.Ready()
			<-ctx.Done()
			return nil
		})
		defer m.Stop()
		answer := func(to Ticket, body string) {
			m.deliver(driver.Delivery{Headers: []driver.Header{{Name: Header, Value: to.String()}}, Body: []byte(body)})
		}
		late, abandoned, _ := m.Expect(t.Context())
		m.Forget(late)
		live, result, _ := m.Expect(t.Context())
		answer(late, "late")
		answer(Ticket{newAddress(), live.Call}, "another process's")
		m.deliver(driver.Delivery{Body: []byte("no ticket")})
		answer(live, "first")
		answer(live, "repeat")
		if got := string((<-result).Reply.Body); got != "first" || len(result)+len(abandoned)+len(m.calls) != 0 {
			t.Errorf("got %q, and %d calls are left", got, len(m.calls))
		}
	})
}

func TestAMailboxThatCannotOpenEnds(t *testing.T) {
	for want, listen := range map[error]func(context.Context, driver.Mailbox) error{
		driver.ErrNotFound:    func(context.Context, driver.Mailbox) error { return driver.ErrNotFound },
		driver.ErrUnavailable: func(ctx context.Context, _ driver.Mailbox) error { <-ctx.Done(); return ctx.Err() },
	} {
		synctest.Test(t, func(t *testing.T) {
			if m := start(listen); !errors.Is(m.Opened(t.Context()), want) || !m.Ended() {
				t.Errorf("got %v, want %v", m.Opened(t.Context()), want)
			}
		})
	}
}
