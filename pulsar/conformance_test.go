package pulsar_test

import (
	"testing"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/internal/servers"
	"github.com/ferry/ferry/pulsar"
	"github.com/ferry/ferry/testkit/conformance"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, harness(t, func(cfg *pulsar.Config, s *servers.Server) { cfg.AdminURL, cfg.Partitions = s.AdminURL, 3 }))
}

func TestConformanceWithoutAdmin(t *testing.T) {
	t.Parallel()
	h := harness(t, func(*pulsar.Config, *servers.Server) {})
	h.Restartable = func(t *testing.T) (open func(*testing.T) driver.Driver, stop, start func()) {
		t.Skip("it starts a JVM twice, so only TestConformance runs it")
		return nil, nil, nil
	}
	conformance.Run(t, h)
}

func harness(t *testing.T, adjust func(*pulsar.Config, *servers.Server)) conformance.Harness {
	server := shared(t)
	open := func(t *testing.T, s *servers.Server, cfg pulsar.Config) driver.Driver {
		adjust(&cfg, s)
		return must(pulsar.New(deadline(t), cfg))(t)
	}
	return conformance.Harness{
		Lease: lease,
		Open:  func(t *testing.T) driver.Driver { return open(t, server, bare(server)) },
		Partitioned: func(t *testing.T) (driver.Driver, func(bool)) {
			cfg, p := faulty(t, server)
			return open(t, server, cfg), p.Blackhole
		},
		Restartable: func(t *testing.T) (func(*testing.T) driver.Driver, func(), func()) {
			s := servers.Private(t, servers.Pulsar, servers.Options{})
			return func(t *testing.T) driver.Driver { return open(t, s, bare(s)) }, s.Kill, s.Start
		},
	}
}
