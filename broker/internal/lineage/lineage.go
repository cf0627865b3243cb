// Package lineage lets package asyncapi list a topic's earlier versions, without broker exporting them.
package lineage

// A Version is one link of a chain of upcasters.
type Version struct {
	Type, Version string
	// Topic is the broker.Topic that declares it.
	Topic any
}

// Of lists the versions of a broker.Topic, newest first. Package broker sets it.
var Of func(topic any) []Version
