package dsn

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestParseReadsEveryPart(t *testing.T) {
	u, err := Parse(" Kafka://ann:p%40ss@one,two:1,[::1]/a%2Fb?n=3&wait=2s&mode=FAST&tls=true\n", 9092)
	if err != nil {
		t.Fatal(err)
	}
	if u.Scheme != "kafka" || u.User != "ann" || u.Password != "p@ss" || u.Path != "a/b" ||
		!slices.Equal(u.Hosts, []string{"one:9092", "two:1", "[::1]:9092"}) {
		t.Errorf("parsed as %+v", u)
	}
	if u.Int("n", 0) != 3 || u.Duration("wait", 0) != 2*time.Second || u.Choice("mode", "fast", "slow") != "fast" ||
		u.Int("absent", 7) != 7 || u.TLS(false) == nil || u.Err() != nil {
		t.Errorf("parameters misread: %+v", u)
	}
}

func TestErrorsNameTheCauseAndKeepSecrets(t *testing.T) {
	for raw, want := range map[string]string{
		"ann:hunter2@host":              "no scheme",
		"x://ann:hunter2":               "port",
		"x://ann:hunter2@":              "needs a host",
		"x://ann:hunter2@host:99999":    "port",
		"x://ann:hunter2/x@host":        "percent-encode",
		"x://ann:1?hunter2@host":        "percent-encode",
		"x://ann:hunter2%zz@host":       "%25",
		"x://ann:hunter2@a, b":          "commas",
		"x://host?n=hunter2":            "whole number",
		"x://host?n=1&n=2":              "more than once",
		"x://host?n=1&hunter2":          "unknown parameter",
		"x://host?pasword=hunter2":      `"pasword": x:// takes n, tls`,
		"x://host?tls_key=hunter2":      "tls_cert and tls_key",
		"x://host?tls_ca=hunter2":       "PEM file",
		"x://host?tls=false&tls_ca=any": "contradicts",
	} {
		u, err := Parse(raw, 1)
		if err == nil {
			u.Int("n", 0)
			u.TLS(false)
			err = u.Err()
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want it to say %q", raw, err, want)
		}
	}
}
