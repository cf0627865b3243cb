package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strconv"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/dsn"
)

const (
	defaultBodyField = "body"
	maxShards        = 256
	minLease         = 100 * time.Millisecond
	// The server's default proto-max-bulk-len, past which it drops the connection.
	serverMaxBytes = 512 << 20
)

// Config sets up a Driver. The zero value uses streams on localhost:6379.
type Config struct {
	// URL is the server and its settings, as broker.Open takes them. A field
	// set here beats the parameter of the same meaning.
	URL string
	// Client is used instead of a URL, for Sentinel, rotating credentials or
	// hooks. The driver does not close it. It cannot be a Ring.
	Client goredis.UniversalClient

	// PubSub publishes to channels instead of streams. Nothing is kept, so
	// subscriptions must be AtMostOnce.
	PubSub bool

	// Shards is the number of streams in a new topic, and so the most members
	// that an ordered group can keep busy. It is fixed for good. The default is 8.
	Shards int
	// Retention is how long a new topic keeps entries that every group has
	// finished, for groups yet to come. The default is 24 hours.
	Retention time.Duration
	// MaxLength bounds each shard of a new topic. At the bound finished entries
	// go early, and if there are none publishing is refused. The default is 250,000.
	MaxLength int

	// Lease is how long a silent member keeps its messages. Shorter fails over
	// sooner, but cancels handlers at a shorter pause. The default is 15 seconds.
	Lease time.Duration
	// WaitReplicas is how many replicas must have a message before it counts as
	// confirmed (WAIT). With the default, none, a failover can lose messages.
	WaitReplicas int
	// MaxMessageBytes caps a message, headers included. The server does nothing
	// else while it copies one. The default is 8 MiB.
	MaxMessageBytes int

	// Existing maps topics to streams or channels that someone else made, for
	// publishing and subscribing alike. One named like its topic, with bodies
	// in the field "body", needs no entry.
	Existing map[string]Existing

	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Existing is a stream or channel that someone else made. Ferry never trims it.
type Existing struct {
	// Name is the stream's key, or the channel. The default is the topic's name.
	Name string
	// BodyField is the field of an entry that holds the body; the others are
	// headers. The default is "body".
	BodyField string
}

func init() {
	open := func(ctx context.Context, url string, env driver.Env) (driver.Driver, error) {
		d, err := connect(ctx, Config{URL: url, Logger: env.Logger}, env.Source)
		if err != nil {
			return nil, err
		}
		return d, nil
	}
	driver.Register("redis", open)
	driver.Register("rediss", open)
}

// readURL fills the fields that are unset, and returns how to make the client.
func (c *Config) readURL(source string) (*goredis.UniversalOptions, error) {
	u, err := dsn.Parse(cmp.Or(c.URL, "redis://localhost"), 6379)
	if err != nil {
		return nil, err
	}
	if u.Scheme != "redis" && u.Scheme != "rediss" {
		return nil, errors.New("the URL must start with redis:// or rediss://")
	}
	db, err := strconv.Atoi(cmp.Or(u.Path, "0"))
	if err != nil || db < 0 {
		return nil, errors.New("the URL's path must be a database number: write it like redis://host:6379/0")
	}
	opts := &goredis.UniversalOptions{
		Addrs: u.Hosts, DB: db, Username: u.User, Password: u.Password,
		AuthEmptyPassword: true, // A user with no password must not become the default user.
		TLSConfig:         u.TLS(u.Scheme == "rediss"),
		IsClusterMode:     u.Bool("cluster", false),
		ClientName:        clientName(source),

		Protocol:              2,
		ContextTimeoutEnabled: true,
		ReadTimeout:           callTimeout,
		// The driver retries where it is safe, and fails fast where it is not.
		MaxRetries: -1, DialerRetries: 1,
		// Connections are made on demand. One pool means that any request can retire one gone stale.
		PoolSize: 128, PipelinePoolSize: -1,
	}
	opts.Dialer = quietDialer(opts.TLSConfig)
	c.PubSub = u.Choice("mode", "streams", "pubsub") == "pubsub" || c.PubSub
	c.Shards = cmp.Or(c.Shards, u.Int("shards", 0))
	c.Retention = cmp.Or(c.Retention, u.Duration("retention", 0))
	c.MaxLength = cmp.Or(c.MaxLength, u.Int("max_length", 0))
	c.Lease = cmp.Or(c.Lease, u.Duration("lease", 0))
	c.WaitReplicas = cmp.Or(c.WaitReplicas, u.Int("wait_replicas", 0))
	c.MaxMessageBytes = cmp.Or(c.MaxMessageBytes, u.Int("max_message_bytes", 0))
	switch {
	case len(u.Hosts) > 1 && !opts.IsClusterMode:
		return nil, errors.New("the URL has several hosts: add cluster=true, or for Sentinel set Config.Client")
	case opts.IsClusterMode && db != 0:
		return nil, errors.New("a cluster has only database 0: remove the URL's path")
	}
	return opts, u.Err()
}

// clientName keeps to the characters that CLIENT SETNAME takes.
func clientName(source string) string {
	return strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' {
			return '_'
		}
		return r
	}, source)
}

func (c *Config) fillDefaults() error {
	c.Shards = cmp.Or(c.Shards, 8)
	c.Retention = cmp.Or(c.Retention, 24*time.Hour)
	c.MaxLength = cmp.Or(c.MaxLength, 250_000)
	c.Lease = cmp.Or(c.Lease, 15*time.Second)
	c.MaxMessageBytes = cmp.Or(c.MaxMessageBytes, 8<<20)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Existing = maps.Clone(c.Existing)
	_, ring := c.Client.(*goredis.Ring)
	switch {
	case c.Client != nil && c.URL != "":
		return errors.New("both URL and Client are set: keep one")
	case ring:
		return errors.New("a Ring moves keys when a server is down, which would strand messages: use a Client or ClusterClient")
	case c.Shards < 1 || c.Shards > maxShards:
		return fmt.Errorf("shards must be from 1 to %d", maxShards)
	case c.Retention < time.Millisecond:
		return errors.New("retention must be at least 1ms")
	case c.MaxLength < 1 || c.MaxLength > 1<<31-1:
		return errors.New("max_length must be from 1 to 2147483647")
	case c.Lease < minLease:
		return fmt.Errorf("lease must be at least %v", minLease)
	case c.WaitReplicas < 0:
		return errors.New("wait_replicas cannot be negative")
	case c.MaxMessageBytes < 1 || c.MaxMessageBytes > serverMaxBytes:
		return fmt.Errorf("max_message_bytes must be from 1 to %d", serverMaxBytes)
	}
	return nil
}

// Stream subscribes to an existing stream instead of the topic's own, or in
// Pub/Sub mode to another channel.
func Stream(name string) driver.Option { return option(func(s *source) { s.Name = name }) }

// BodyField names the field that holds the body in an existing stream's entries.
func BodyField(name string) driver.Option { return option(func(s *source) { s.BodyField = name }) }

// ConsumerGroup names the consumer group in Redis, for a name that
// Subscription.Group cannot spell.
func ConsumerGroup(name string) driver.Option { return option(func(s *source) { s.group = name }) }

type option func(*source)

func (option) System() string { return system }

// source is where a subscription reads.
type source struct {
	Existing
	group string
}

func (c *Config) existing(topic string) Existing {
	e, ok := c.Existing[topic]
	if ok {
		e.Name = cmp.Or(e.Name, topic)
	}
	return e
}

func (c *Config) source(spec driver.GroupSpec) (source, error) {
	s := source{Existing: c.existing(spec.Topic), group: spec.Name}
	for _, o := range spec.Options {
		set, ok := o.(option)
		if !ok {
			return s, driver.Errorf(driver.ErrUnsupported, "redis: the option %T is not one of package redis: remove it", o)
		}
		set(&s)
	}
	if s.group == "" {
		return s, errors.New("redis: the consumer group's name is empty")
	}
	return s, nil
}
