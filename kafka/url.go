package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/dsn"
)

func init() { driver.Register(system, open) }

func open(ctx context.Context, url string, env driver.Env) (driver.Driver, error) {
	cfg, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	cfg.ClientName, cfg.Logger = env.Source, env.Logger
	d, err := New(ctx, cfg)
	if err != nil {
		return nil, err
	}
	return d, nil
}

func parseURL(raw string) (Config, error) {
	u, err := dsn.Parse(raw, 9092)
	if err != nil {
		return Config{}, err
	}
	if u.Path != "" {
		return Config{}, errors.New("the URL has a path: name topics in Publish and Subscribe, and percent-encode any / in a password")
	}
	cfg := Config{
		Hosts:               u.Hosts,
		TLS:                 u.TLS(false),
		Compression:         u.Choice("compression", slices.Sorted(maps.Keys(codecs))...),
		Lease:               u.Duration("lease", 0),
		Refresh:             u.Duration("refresh", 0),
		FetchBytes:          u.Int("fetch_bytes", 0),
		CommitMetadataBytes: u.Int("commit_metadata_bytes", 0),
		Partitions:          u.Int("partitions", 0),
		Replicas:            u.Int("replicas", 0),
		MinInSync:           u.Int("min_in_sync", 0),
		Retention:           u.Retention(),
		Compact:             u.Bool("compact", false),
		MaxMessageBytes:     u.Int("max_message_bytes", 0),
	}
	cfg.SASL, err = mechanism(u)
	if bad := u.Err(); bad != nil {
		return Config{}, bad
	}
	return cfg, err
}

func mechanism(u *dsn.URL) (sasl.Mechanism, error) {
	name := u.Choice("sasl", "plain", "scram-sha-256", "scram-sha-512", "oauthbearer")
	tokenFile := u.String("token_file", "")
	switch {
	case tokenFile != "" && name != "oauthbearer":
		return nil, errors.New("token_file needs sasl=oauthbearer")
	case tokenFile != "":
		// Read for each connection, so that whatever rotates the token need not tell us.
		return oauth.Oauth(func(context.Context) (oauth.Auth, error) {
			token, err := os.ReadFile(tokenFile)
			return oauth.Auth{Token: strings.TrimSpace(string(token))}, err
		}), nil
	case name == "oauthbearer" && u.Password == "":
		return nil, errors.New("sasl=oauthbearer needs token_file, or the token as the password: kafka://:token@host")
	case name == "oauthbearer":
		return oauth.Auth{Token: u.Password}.AsMechanism(), nil
	case name == "" && u.User == "" && u.Password == "":
		return nil, nil
	case u.User == "" || u.Password == "":
		return nil, errors.New("SASL needs a user and a password: kafka://user:password@host")
	case name == "scram-sha-256":
		return scram.Auth{User: u.User, Pass: u.Password}.AsSha256Mechanism(), nil
	case name == "scram-sha-512":
		return scram.Auth{User: u.User, Pass: u.Password}.AsSha512Mechanism(), nil
	default:
		return plain.Auth{User: u.User, Pass: u.Password}.AsMechanism(), nil
	}
}
