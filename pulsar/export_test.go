package pulsar

import "time"

// RecheckEvery shortens the wait between looks for added partitions and private topics.
func (d *Driver) RecheckEvery(interval time.Duration) { d.recheck = interval }

// Partitioners are the hash functions by name.
var Partitioners = partitioners
