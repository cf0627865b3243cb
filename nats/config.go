package nats

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/dsn"
)

const (
	defaultShards = 4
	maxShards     = 256
	defaultLease  = 10 * time.Second
	minLease      = 100 * time.Millisecond
	maxLease      = 10 * time.Minute
)

// Config describes a connection. The zero value uses JetStream on 127.0.0.1:4222.
type Config struct {
	// Servers are host:port pairs. The rest of a cluster is discovered.
	Servers []string
	// TLS turns TLS on. Give it a certificate for mutual TLS.
	TLS *tls.Config
	// User and Password, Token, CredentialsFile (a user JWT with its seed) and
	// NKeyFile (a user seed) are the ways to authenticate.
	User, Password, Token, CredentialsFile, NKeyFile string
	// Options are applied after the driver's own, and so override them.
	Options []nats.Option

	// Conn is a connection of your own, used in place of all the above and never
	// closed. Make it with nats.MaxReconnects(-1): by default the client gives up
	// for good after 60 attempts.
	Conn *nats.Conn

	// Core uses core NATS, which keeps nothing: subscriptions must be AtMostOnce.
	Core bool
	// Domain is the JetStream domain, where it is not the server's own.
	Domain string
	// Lease is how long a silent member keeps its shards and, as the AckWait of
	// a new group, its messages. The default is 10s. A shorter one recovers from
	// a crash sooner, and cancels handlers after a shorter hiccup.
	Lease time.Duration
	// Streams shapes the streams that the driver creates.
	Streams StreamConfig
	// Existing maps topic names to subjects that someone else set up, for
	// publishing and subscribing alike.
	Existing map[string]Existing
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// StreamConfig shapes new streams. A stream that exists is never altered. A
// dead-letter stream takes only Replicas and Compress, and has no limits.
type StreamConfig struct {
	// Shards caps how many members share an ordered group's work; it does not cap
	// handlers. The default is 4 and the most is 256. Each costs every group a
	// consumer, and the count never changes.
	Shards int
	// Replicas defaults to 3 in a cluster, and otherwise 1.
	Replicas int
	// Policy says when messages go. By default only the limits below remove them.
	// With jetstream.InterestPolicy they go once every group has finished them,
	// or at once if there is no group; jetstream.WorkQueuePolicy allows one group.
	Policy jetstream.RetentionPolicy
	// MaxAge removes older messages, read or not. Zero keeps them.
	MaxAge time.Duration
	// MaxMessages and MaxBytes cap the stream. Zero is no cap.
	MaxMessages, MaxBytes int64
	// DiscardOld makes a full stream drop its oldest messages, read or not. By
	// default it refuses new ones.
	DiscardOld bool
	// Compress stores messages compressed with S2.
	Compress bool
}

// Existing names subjects that someone else set up.
type Existing struct {
	// Stream stores the subjects. Core NATS has none.
	Stream string
	// Subject may have wildcards. A message's Route is then the part of its
	// subject from the first wildcard on: "eu.paid" under "orders.>".
	Subject string
}

func (e Existing) check(core bool) error {
	switch {
	case !validPattern(e.Subject):
		return fmt.Errorf("%q is not a subject: use dotted words without spaces, and > only as the last", e.Subject)
	case core && e.Stream != "":
		return errors.New("core NATS has no streams: leave the stream's name empty, or use JetStream")
	case !core && !validName(e.Stream):
		return fmt.Errorf("%q is not a stream's name", e.Stream)
	}
	return nil
}

func (c Config) withDefaults() (Config, error) {
	c.Lease = cmp.Or(c.Lease, defaultLease)
	c.Streams.Shards = cmp.Or(c.Streams.Shards, defaultShards)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Existing = maps.Clone(c.Existing)
	if len(c.Servers) == 0 {
		c.Servers = []string{"127.0.0.1:4222"}
	}
	switch s := c.Streams; {
	case c.Lease < minLease || c.Lease > maxLease:
		return c, fmt.Errorf("nats: the lease must be from %v to %v, not %v", minLease, maxLease, c.Lease)
	case s.Shards < 1 || s.Shards > maxShards:
		return c, fmt.Errorf("nats: shards must be from 1 to %d, not %d", maxShards, s.Shards)
	case s.Replicas < 0 || s.Replicas > 5:
		return c, fmt.Errorf("nats: replicas must be from 1 to 5, not %d", s.Replicas)
	case s.MaxAge < 0 || s.MaxMessages < 0 || s.MaxBytes < 0:
		return c, errors.New("nats: a stream's limits cannot be negative; zero is no limit")
	case strings.Contains(strings.Join(c.Servers, ""), "@"):
		return c, errors.New("nats: Servers holds only host:port; put credentials in User, Password or Token")
	}
	for topic, e := range c.Existing {
		if err := e.check(c.Core); err != nil {
			return c, fmt.Errorf("nats: Existing[%q]: %w", topic, err)
		}
	}
	return c, nil
}

func parseURL(raw string) (Config, error) {
	u, err := dsn.Parse(raw, nats.DefaultPort)
	if err != nil {
		return Config{}, err
	}
	policies := map[string]jetstream.RetentionPolicy{
		"interest": jetstream.InterestPolicy, "workqueue": jetstream.WorkQueuePolicy,
	}
	cfg := Config{
		Servers:         u.Hosts,
		TLS:             u.TLS(false),
		Token:           u.String("token", ""),
		CredentialsFile: u.String("creds", ""),
		NKeyFile:        u.String("nkey", ""),
		Core:            u.Choice("mode", "jetstream", "core") == "core",
	}
	if !cfg.Core {
		cfg.Domain = u.String("domain", "")
		cfg.Lease = u.Duration("lease", 0)
		cfg.Streams = StreamConfig{
			Shards:      u.Int("shards", 0),
			Replicas:    u.Int("replicas", 0),
			Policy:      policies[u.Choice("policy", "limits", "interest", "workqueue")],
			MaxAge:      u.Duration("retention", 0),
			MaxMessages: int64(u.Int("max_messages", 0)),
			MaxBytes:    int64(u.Int("max_bytes", 0)),
			DiscardOld:  u.Choice("discard", "new", "old") == "old",
			Compress:    u.Choice("compression", "none", "s2") == "s2",
		}
	}
	if u.Password == "" && cfg.Token == "" {
		cfg.Token = u.User // As in every NATS client, a lone name is a token.
	} else {
		cfg.User, cfg.Password = u.User, u.Password
	}
	if u.Path != "" {
		return Config{}, errors.New("nats: the URL takes no path: use nats://host:4222")
	}
	return cfg, u.Err()
}

// Stream reads a subject of a stream that someone else made, in place of the
// topic's own stream. The subject is as in Existing.
func Stream(name, subject string) driver.Option {
	return existingOption{Stream: name, Subject: subject}
}

// Subject reads a core NATS subject, in place of the topic's own. The subject
// is as in Existing.
func Subject(subject string) driver.Option { return Stream("", subject) }

// Consumer reads an existing stream through a durable pull consumer that
// someone else made, so that the driver creates none. The consumer's own filter
// and start apply. In an ordered group nothing but Ferry may pull from it.
func Consumer(name string) driver.Option { return consumerOption(name) }

type (
	existingOption Existing
	consumerOption string
)

func (existingOption) System() string { return system }
func (consumerOption) System() string { return system }

// settings are one subscription's options.
type settings struct {
	existing Existing
	consumer string
}

func (d *Driver) settings(spec driver.GroupSpec) (settings, error) {
	s := settings{existing: d.cfg.Existing[spec.Topic]}
	for _, o := range spec.Options {
		var err error
		switch o := o.(type) {
		case existingOption:
			s.existing = Existing(o)
			err = s.existing.check(d.cfg.Core)
		case consumerOption:
			if s.consumer = string(o); !validName(s.consumer) {
				err = fmt.Errorf("%q is not a consumer's name", s.consumer)
			}
		default:
			err = fmt.Errorf("%T is not an option of this driver", o)
		}
		if err != nil {
			return s, driver.Errorf(driver.ErrUnsupported, "nats: topic %q: %w", spec.Topic, err)
		}
	}
	if s.consumer != "" && s.existing.Stream == "" {
		return s, driver.Errorf(driver.ErrUnsupported, "nats: Consumer(%q) needs its stream, from nats.Stream or Config.Existing", s.consumer)
	}
	return s, nil
}
