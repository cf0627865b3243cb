package nats

import (
	"context"
	"sync"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/ferry/ferry/internal/backoff"
)

// The server passes over what a stream's limits have removed without telling a
// consumer. So members compare the stream's first message with how far their
// consumers have read. Consumers are filtered and the messages are gone, so that
// shows which messages were not read, but not whose they were.

// reach is what is known of a group's progress in its stream.
type reach struct {
	mu sync.Mutex
	// last is the stream's last sequence at the latest look.
	last      uint64
	consumers map[string]consumerReach
}

type consumerReach struct {
	// through is the sequence up to which everything was read, reported or not meant for it.
	through uint64
	behind  bool
}

// drops reports whether a stream removes messages unread. Under the other
// policies it also removes finished ones, which would look the same.
func drops(cfg jetstream.StreamConfig) bool {
	sized := cfg.MaxMsgs > 0 || cfg.MaxBytes > 0
	return cfg.Retention == jetstream.LimitsPolicy && (cfg.MaxAge > 0 || sized && cfg.Discard == jetstream.DiscardOld)
}

func (g *group) watchLimits(ctx context.Context, sources []source) {
	for backoff.Sleep(ctx, g.driver.cfg.Lease) {
		g.reportRemoved(ctx, sources)
	}
}

// reportRemoved leaves a server that does not answer for the lanes to report.
func (g *group) reportRemoved(ctx context.Context, sources []source) {
	// The stream comes first, so that a consumer cannot seem further behind than it is.
	name := sources[0].topic.stream()
	stream, err := g.driver.streamInfo(ctx, name)
	if err != nil {
		return
	}
	var consumers []*jetstream.ConsumerInfo
	for _, s := range sources {
		if s.topic.side() {
			continue
		}
		info, err := g.driver.consumerInfo(ctx, name, s.name)
		if err != nil {
			return
		}
		consumers = append(consumers, info)
	}
	if from, to := g.reach.advance(stream.State, consumers); from <= to {
		g.spec.Logger.ErrorContext(ctx, "nats: the stream's limits removed messages before the group had read them, "+
			"so any that were meant for it are lost", "stream", name, "from", from, "to", to)
	}
}

// advance returns the sequences that were removed unread since the last look, or an empty range.
func (r *reach) advance(stream jetstream.StreamState, consumers []*jetstream.ConsumerInfo) (from, to uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.consumers == nil || stream.LastSeq < r.last { // The stream was made anew.
		r.consumers = map[string]consumerReach{}
	}
	r.last = stream.LastSeq
	removed := max(stream.FirstSeq, 1) - 1
	// An idle consumer's position lags, so it counts only if no other has got further.
	slowest, furthest := removed, uint64(0)
	for _, info := range consumers {
		before, behind := r.consumers[info.Name], info.NumPending > 0
		through := max(before.through, info.Delivered.Stream)
		if furthest = max(furthest, through); behind || before.behind {
			slowest = min(slowest, through)
		}
		if !behind {
			through = max(through, stream.LastSeq)
		}
		r.consumers[info.Name] = consumerReach{through: max(through, removed), behind: behind}
	}
	return min(slowest, furthest) + 1, removed
}
