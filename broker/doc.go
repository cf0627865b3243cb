// Package broker publishes and handles messages with the same guarantees on every broker.
//
// [Open] a [Bus] by URL, having imported the driver's package. [Bus.Publish]
// returns once the broker has confirmed. [Bus.Subscribe] attaches a [Handler]
// to a group, and [Bus.Run] handles messages until its context ends: at least
// once, in order for each key, with bounded retries and then a dead-letter topic.
//
// A handler's error decides what happens next; see [Permanent], [RetryAfter],
// [Defer] and [Discard]. [Topic] adds types, and [Middleware] adds policy.
package broker
